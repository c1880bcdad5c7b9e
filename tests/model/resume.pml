/*
 * Resuming a queue (ipc/ledger.h, daemon/rma/replay.c and resume.c): a rank, its peer on another node, and
 * their daemons. At any step either daemon may be killed, or either end may give up the link.
 *
 * In each round the rank posts a put, and then a signal that releases the peer's buffer. The model shows that
 * every signal lands once and after its data, that no put lands in a buffer that was released, and that the
 * job ends. With ADD it may fail, but only if a daemon was killed within a signal. Without, the signal is a
 * set_signal, which lands with its mark.
 *
 * Only the sender dials here, and one socket stands for all of a link's.
 */
#ifndef FAULTS
#define FAULTS 2
#endif
#define ROUNDS 2
#define TICKETS (2 * ROUNDS)
#define SOCKETS 6
#define NONE 255
#define POISON 99
#define MARK(ticket) (2 * ((ticket) + 1))

/* What the ranks hold: the queue's page, and the peer's buffer, signal word and ledger. */
byte posted, completed, page_taken;
bool failed;
byte buffer = POISON, mark, released;
bool signal;

/* A socket outlives its daemons, as data on its way does. */
mtype = { WQE, QUERY, ACK, REPLY, EPOCH };
chan forth[SOCKETS] = [TICKETS + 1] of { mtype, byte };
chan back[SOCKETS] = [TICKETS + 1] of { mtype, byte };
byte sockets, socket_epoch[SOCKETS], socket_from[SOCKETS], socket_to[SOCKETS];
bool closed[SOCKETS], accepted[SOCKETS];

/* Each daemon: when it started, and its struct link_epoch. */
byte sender_started = 1, sender_epoch, sender_met, sender_socket = NONE;
byte target_started = 1, target_epoch, target_met, target_socket = NONE, stale_socket = NONE;

/* The sender's struct rma_queue, and the target's progress within a signal. */
byte taken, replay_end, landed;
bool asked, known;
byte signal_step, signal_ticket;

byte faults;
bool cut_short;

/* link_resume() and queue_rewind() */
inline sender_replace(epoch)
{
    if
    :: sender_socket != NONE -> closed[sender_socket] = true
    :: else
    fi;
    sender_epoch = epoch; sender_met = 0; sender_socket = NONE;
    replay_end = page_taken; taken = completed; landed = 0; asked = false; known = false
}

inline target_replace(epoch)
{
    if
    :: target_socket != NONE ->
        closed[target_socket] = true;
#ifdef OLD_LINK_STAYS
        stale_socket = target_socket
#endif
    :: else
    fi;
    target_epoch = epoch; target_met = 0; target_socket = NONE
}

active proctype rank()
{
    do
    :: atomic { posted < TICKETS && released == posted / 2 -> posted = posted + 2 }
    :: completed == TICKETS || failed -> break
    od
}

/* Like a kernel, it clears the signal. The buffer is then its own until it asks for the next round. */
active proctype peer()
{
    do
    :: atomic { released < ROUNDS && signal -> assert(buffer == released); signal = false; buffer = POISON }
       atomic { assert(buffer == POISON && !signal); released++ }
    :: released == ROUNDS && completed == TICKETS -> assert(buffer == POISON && !signal); break
    :: failed -> assert(cut_short); break
    od
}

#define SENDER_IS_READY (!failed && sender_socket != NONE && taken < posted)

active proctype sender()
{
    mtype kind;
    byte value;
end:
    do
    /* rma_dial() and link_for_socket(). A link that has met no daemon has sent nothing. */
    :: d_step {
        !failed && sender_socket == NONE && taken < posted ->
        assert(sockets < SOCKETS);
        socket_epoch[sockets] = sender_epoch; socket_from[sockets] = sender_started;
        socket_to[sockets] = target_started;
        sender_met = target_started; sender_socket = sockets; sockets++
    }
    /* socket_lose() */
    :: d_step {
        sender_socket != NONE && closed[sender_socket] && empty(back[sender_socket]) ->
        sender_replace(sender_epoch + 1)
    }
    /* replay_action() */
    :: d_step {
        SENDER_IS_READY && taken < replay_end && !asked -> asked = true; forth[sender_socket] ! QUERY, 0
    }
    :: d_step { SENDER_IS_READY && taken < landed -> taken++; completed = taken }
    :: d_step {
        SENDER_IS_READY && taken >= landed && (known || taken >= replay_end) ->
        page_taken = (taken >= page_taken -> taken + 1 : page_taken);
        forth[sender_socket] ! WQE, taken; taken++
    }
    :: d_step {
        sender_socket != NONE && nempty(back[sender_socket]) ->
        back[sender_socket] ? kind, value;
        if
        :: kind == ACK -> completed = value + 1
        :: kind == EPOCH -> sender_replace(value)
        :: kind == REPLY ->
            known = true;
#ifndef NO_LEDGER
            landed = value / 2;
#endif
#ifndef GUESS
            failed = value % 2 && value / 2 >= completed
#endif
        fi;
        kind = 0; value = 0
    }
    od
}

inline target_receive(socket)
{
    forth[socket] ? kind, value;
    if
    :: kind == QUERY -> back[socket] ! REPLY, mark
    :: kind == WQE && value % 2 == 0 -> buffer = value / 2; back[socket] ! ACK, value
#ifdef ADD
    /* mark_begin() */
    :: else -> mark = MARK(value) - 1; signal_ticket = value; signal_step = 1
#else
    /* cpu_set() */
    :: else -> assert(!signal); signal = true; mark = MARK(value); back[socket] ! ACK, value
#endif
    fi;
    kind = 0; value = 0
}

/* link_for_socket(). Sockets are accepted in any order. */
inline target_accept(socket)
{
    accepted[socket] = true;
    value = (target_met && socket_from[socket] > target_met -> target_epoch + 1 : target_epoch);
    value = (socket_from[socket] >= target_met && socket_epoch[socket] > value -> socket_epoch[socket] : value);
    if
    :: value > target_epoch -> target_replace(value)
    :: else
    fi;
    value = 0;
    if
    :: socket_from[socket] >= target_met && socket_epoch[socket] == target_epoch ->
        assert(target_socket == NONE);
        target_met = socket_from[socket]; target_socket = socket
    :: else -> back[socket] ! EPOCH, target_epoch; closed[socket] = true
    fi
}

#define ACCEPT(socket)                                                                                       \
    d_step {                                                                                                 \
        !signal_step && socket < sockets && !accepted[socket] && socket_to[socket] == target_started ->      \
        target_accept(socket)                                                                                \
    }

active proctype target()
{
    mtype kind;
    byte value;
end:
    do
    :: ACCEPT(0)
    :: ACCEPT(1)
    :: ACCEPT(2)
    :: ACCEPT(3)
    :: ACCEPT(4)
    :: ACCEPT(5)
    :: d_step { !signal_step && target_socket != NONE && nempty(forth[target_socket]) -> target_receive(target_socket) }
    :: d_step { !signal_step && stale_socket != NONE && nempty(forth[stale_socket]) -> target_receive(stale_socket) }
    :: d_step { signal_step == 1 -> assert(!signal); signal = true; signal_step = 2 }
    :: d_step {
        signal_step == 2 -> mark = MARK(signal_ticket); signal_step = 0;
        if
        :: target_socket != NONE -> back[target_socket] ! ACK, signal_ticket
        :: else
        fi;
        signal_ticket = 0
    }
    od
}

/* A new daemon has only what the ranks hold. */
active proctype fault()
{
    byte socket;
end:
    do
    :: d_step { faults < FAULTS -> faults++; sender_started++; sender_replace(0) }
    :: d_step {
        faults < FAULTS -> faults++; cut_short = cut_short || signal_step; signal_step = 0; signal_ticket = 0;
        for (socket : 0 .. SOCKETS - 1) {
            closed[socket] = closed[socket] || socket < sockets
        }
        socket = 0; target_started++; target_replace(0); stale_socket = NONE
    }
    :: d_step { faults < FAULTS && sender_socket != NONE -> faults++; sender_replace(sender_epoch + 1) }
    :: d_step {
        faults < FAULTS && target_socket != NONE && !signal_step -> faults++; target_replace(target_epoch + 1)
    }
    od
}
