#include "libclient/algo/call_selection.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "ipc/log.h"
#include "ipc/names.h"

enum { NAME_BYTES = TUNING_NAME_BYTES + sizeof "_Simple" };

static const char SPACES[] = " \t\r\n";

/* The choices that NCCL has. A last `_` stands for any ending. */
static const char *const nccl_names[] = {"TREE_LL128",
                                         "TREE_SIMPLE",
                                         "RING_LL128",
                                         "RING_SIMPLE",
                                         "COLLNET_DIRECT_SIMPLE",
                                         "COLLNET_CHAIN_SIMPLE",
                                         "NVLS_SIMPLE",
                                         "NVLSTREE_SIMPLE",
                                         "PAT_SIMPLE",
                                         "SYMK_",
                                         "GENK_"};

struct word {
    char text[NAME_BYTES]; /* without spaces; a longer one is cut, and is still longer than any name */
    bool negated;
};

/* Returns where the word ends. */
static const char *word_read(const char *text, struct word *word)
{
    size_t length = 0;

    text += strspn(text, SPACES);
    *word = (struct word){.negated = *text == '^'};
    for (text += word->negated; *text && *text != ',' && *text != '+'; text++)
        if (!strchr(SPACES, *text) && length + 1 < sizeof word->text)
            word->text[length++] = *text;
    return text;
}

static bool word_starts(const struct word *word, const char *name)
{
    return strncasecmp(name, word->text, strlen(word->text)) == 0;
}

static void choice_name(const char *algorithm, bool ll, char name[NAME_BYTES])
{
    snprintf(name, NAME_BYTES, "%s_%s", algorithm, ll ? "LL" : "Simple");
}

static bool word_is_known(const struct word *word)
{
    char name[NAME_BYTES];

    for (size_t index = 0; index < sizeof nccl_names / sizeof *nccl_names; index++) {
        size_t length = strlen(nccl_names[index]);
        if (word_starts(word, nccl_names[index]) ||
            (nccl_names[index][length - 1] == '_' && strncasecmp(nccl_names[index], word->text, length) == 0))
            return true;
    }
    for (const struct algorithm *const *algorithm = algorithms; *algorithm; algorithm++) {
        for (int ll = 0; ll <= (*algorithm)->has_ll; ll++) {
            choice_name((*algorithm)->name, ll, name);
            if (word_starts(word, name))
                return true;
        }
    }
    return false;
}

static bool text_check(const char *text, char *failure, size_t size)
{
    for (struct word word; *text; text += *text != '\0') {
        text = word_read(text, &word);
        if (word.text[0] ? word_is_known(&word) : !word.negated)
            continue;
        snprintf(failure, size, "no algorithm is named \"%s\"", word.text);
        return false;
    }
    return true;
}

/* Empty words are skipped, and a text of nothing else allows everything. */
static bool text_allows(const char *text, const char *algorithm, bool ll)
{
    bool has_words = false, term_has_words = false, term_allows = true;
    char name[NAME_BYTES];

    choice_name(algorithm, ll, name);
    for (struct word word;; text++) {
        text = word_read(text, &word);
        if (word.text[0]) {
            has_words = term_has_words = true;
            term_allows &= word_starts(&word, name) != word.negated;
        }
        if (*text == '+')
            continue;
        if (term_has_words && term_allows)
            return true;
        if (!*text)
            return !has_words;
        term_has_words = false;
        term_allows = true;
    }
}

/* The table's algorithm comes first, then those that keep the order of sums, then the table's protocol. */
static bool plan_is_better(const struct plan *plan, const struct plan *best, const struct plan *usual,
                           const struct signature *signature)
{
    const struct algorithm *one = plan->algorithm, *other = best->algorithm;

    if (one == other)
        return plan->ll == usual->ll;
    if (one == usual->algorithm || other == usual->algorithm)
        return one == usual->algorithm;
    if (one->reorders != other->reorders)
        return other->reorders;
    return select_cost(one, plan->team.size, signature) < select_cost(other, plan->team.size, signature);
}

static void order_warn(const struct algorithm *algorithm)
{
    static atomic_bool warned;

    if (!atomic_exchange(&warned, true))
        log_always(
            "config.algSelection selects the %s algorithm for %s, which does not add in rank order, so the "
            "last bits of a result may depend on its size and position",
            algorithm->name, operation_name(algorithm->kind));
}

/* Returns the best `selected` that `text` allows, or 0. Appends the names of all that could run to `known`.
 */
static uint8_t choices_search(const struct planner *planner, const char *text, const struct work *work,
                              const struct plan *usual, char *known, size_t size)
{
    struct plan best = {0};
    uint8_t found = 0;

    for (uint8_t selected = SELECTED_FIRST; selected < 1 << SELECTED_BITS; selected++) {
        struct choice choice = select_for_call(work->signature.kind, selected);
        struct work tried = *work;
        char name[NAME_BYTES];
        if (!choice.algorithm)
            break;
        if (choice.algorithm->supports && !choice.algorithm->supports(&work->signature, usual->team.size))
            continue;
        tried.selected = selected;
        struct plan plan = planner_cut(planner, &tried, MAX_CHANNELS);
        if (plan.ll != choice.ll)
            continue;
        choice_name(plan.algorithm->name, plan.ll, name);
        snprintf(known + strlen(known), size - strlen(known), " %s", name);
        if (text_allows(text, plan.algorithm->name, plan.ll) &&
            (!found || plan_is_better(&plan, &best, usual, &work->signature))) {
            best = plan;
            found = selected;
        }
    }
    if (found && best.algorithm->reorders && best.team.size > 2)
        order_warn(best.algorithm);
    return found;
}

/* As in NCCL, NCCL_ALGO and NCCL_PROTO outrank the call, and a rank that is alone runs no algorithm. */
bool call_selection_apply(const struct planner *planner, const char *text, struct work *work, char *failure,
                          size_t size)
{
    if (!text_check(text, failure, size))
        return false;
    if (planner->network) {
        snprintf(failure, size, "across nodes, Ferry has only tree_Simple");
        return text_allows(text, "tree", false);
    }
    if (planner->layout.ranks == 1 || (planner->selection.filtered >> work->signature.kind & 1))
        return true;

    struct work copy = *work;
    struct plan usual = planner_cut(planner, &copy, MAX_CHANNELS);
    if (text_allows(text, usual.algorithm->name, usual.ll))
        return true;
    snprintf(failure, size, "this call has only");
    work->selected = choices_search(planner, text, work, &usual, failure, size);
    return work->selected != 0;
}
