/*
 * Registration between the two ranks of a node. Each has an application thread, a stream that runs its
 * operations later, and a service thread; the daemon is between them. Comments name the code that each part
 * stands for.
 *
 * In a round, a rank registers a buffer, enqueues a collective on it, and deregisters with that in flight. Rank 0
 * has two rounds, perhaps in one row of its table; with MUTUAL, each rank has one. A peer may fail to map a
 * buffer. At any moment, either rank may stop for good, die, or revoke its communicator.
 *
 * It shows that no rank reads a buffer that it has not mapped, that a run without a fault leaves no mapping
 * behind, and rule 1 of docs/internals/architecture.md: every call returns, whatever the peer does.
 */
#define ROWS 2
#ifdef MUTUAL
#define OPERATIONS 1
#define ROUNDS(rank) 1
#else
#define OPERATIONS 2
#define ROUNDS(rank) (2 - 2 * (rank))
#endif
#define PEER (1 - me)
#define AT(rank, index) (2 * (rank) + (index))

/* A struct region_id in one byte. 0 is none. */
#define ID(row, generation) ((generation) * ROWS + (row))
#define ROW(id) ((id) % ROWS)

mtype = { ADD, REMOVE, MAPPED, UNMAPPABLE, OFFER, DROP, LINKED, SWEEP };

/* The sockets. What does not fit in one is queued by its sender, so a send never waits; spin checks that. */
chan requests[2] = [5] of { mtype, byte };
chan notices[2] = [5] of { mtype, byte };

inline request(kind, id)
{
    assert(nfull(requests[me]));
    requests[me] ! kind, id
}

inline notify(rank, kind, id)
{
    if
    :: !halted[rank] -> assert(nfull(notices[rank])); notices[rank] ! kind, id
    :: else
    fi
}

/* The owner's struct registry, by rank and row, and its region table. */
byte generation[4], region[4], last_use[4], link[4];
bool retired[4];

/* The status pages. */
byte enqueued[2], completed[2];
bool error[2], peer_departed[2];

/* By rank and operation: the region that the work names, and what the rank has written to its peer's mailbox. */
#define STAGED 255
byte work[4], header[4];
bool has_read[4], gave_up[2];

/* By rank and the owner's row: the session's struct mapped_region. And a bit for each id that is mapped. */
byte import[4], mapped[2];

/* The daemon's struct region and struct link, by owner and row. A notice is sent some time after it is posted. */
#define OFFER_POSTED 1
#define OFFERED 2
#define ANSWER_POSTED 3
#define SETTLED 4
#define FAILED 5
byte cached[4], state[4];
bool gone[2];

/* The one fault of a run. */
bool harmed, halted[2], dead[2];

/* Only a broken variant has a call that waits. */
bool waiting[2], answered[4];

/* region_is_idle() */
#ifdef WITHDRAW_AT_ONCE
#define IS_IDLE(at) true
#else
#define IS_IDLE(at) (completed[me] >= last_use[at] && !error[me])
#endif

/* region_withdraw(). The row's link stays, and only its generation tells that it is stale. */
inline region_withdraw(at)
{
    request(REMOVE, region[at]);
    region[at] = 0;
    last_use[at] = 0;
    retired[at] = false;
    answered[at] = false
}

/* row_take() and region_announce() */
inline register()
{
    row = (region[AT(me, 0)] -> 1 : 0);
    generation[AT(me, row)]++;
    region[AT(me, row)] = ID(row, generation[AT(me, row)]);
    request(ADD, region[AT(me, row)])
}

/* registry_bind(), the launch, and registry_launched() */
inline enqueue(id)
{
    work[AT(me, enqueued[me])] = id;
    enqueued[me]++
}

/* region_release() */
inline deregister()
{
    if
    :: IS_IDLE(AT(me, row)) -> region_withdraw(AT(me, row))
    :: else -> retired[AT(me, row)] = true
    fi;
    row = 0
}

/*
 * With FIRST_USE_WAITS, a buffer's first use waits until the peer has mapped it. With BUSY_PEER too, a rank
 * maps nothing while it waits so, as in RCCL.
 */
inline first_use()
{
#ifdef FIRST_USE_WAITS
    waiting[me] = true;
    answered[AT(me, row)] || error[me] || peer_departed[me];
    waiting[me] = false;
#endif
    enqueue(region[AT(me, row)]);
    last_use[AT(me, row)] = enqueued[me]
}

#ifdef BUSY_PEER
#define SERVES (!waiting[me])
#else
#define SERVES true
#endif

/* A collective does wait for a stopped peer, so then the application aborts. Nothing rescues an earlier call. */
proctype application(bit me)
{
    bit row;

    {
        do
        :: atomic { enqueued[me] < ROUNDS(me) -> register(); first_use() }
            atomic { deregister() }
        :: atomic { enqueued[me] == ROUNDS(me) && ROUNDS(me) < OPERATIONS -> enqueued[me] = OPERATIONS }
        :: enqueued[me] == OPERATIONS && (completed[me] == OPERATIONS || gave_up[me]) -> break
        :: atomic { enqueued[me] == OPERATIONS && halted[PEER] && !dead[PEER] && !error[me] -> error[me] = true }
        od
    } unless { halted[me] }
}

#define OWN AT(me, completed[me])
#define THEIRS AT(PEER, completed[me])

/* step_wait() and failure_find() */
inline await(news)
{
    if
    :: (news) && !gave_up[PEER]
    :: error[me] || gave_up[PEER] || (peer_departed[me] && !(news)) -> goto failed
    fi
}

/* region_lend() */
#ifdef NO_GENERATIONS
#define IS_LINKED(id) (link[AT(me, ROW(id))] != 0)
#else
#define IS_LINKED(id) (link[AT(me, ROW(id))] == (id))
#endif

/* The executor: a header, a read of the peer's buffer or of its staging slot, and a barrier. */
proctype stream(bit me)
{
    {
end:    do
        :: atomic {
                completed[me] < enqueued[me] ->
                header[OWN] = (work[OWN] && IS_LINKED(work[OWN]) -> work[OWN] : STAGED);
                work[OWN] = 0
            }
            await(header[THEIRS]);
            atomic {
#ifdef NEVER_LENT /* must fail, or else the next assertion would be idle */
                assert(header[THEIRS] == STAGED);
#endif
                assert(header[THEIRS] == STAGED || mapped[me] >> header[THEIRS] & 1);
                header[THEIRS] = STAGED;
                has_read[OWN] = true
            }
            atomic { await(has_read[THEIRS]); completed[me]++ }
        od;
failed: atomic { error[me] = true; gave_up[me] = true }
    } unless { halted[me] }
}

/* mapped_drop() and import_drop(): only a live owner vouches that nothing reads the region. */
inline import_drop(row)
{
    if
#ifdef UNMAP_DEPARTED
    :: import[AT(me, row)] ->
#else
    :: import[AT(me, row)] && !peer_departed[me] ->
#endif
        mapped[me] = mapped[me] & ~(1 << import[AT(me, row)])
    :: else
    fi;
    import[AT(me, row)] = 0
}

/* session/imports.c */
inline notice_take()
{
    notices[me] ? kind, id;
    if
    :: kind == OFFER ->
        assert(!import[AT(me, ROW(id))]); /* the drop of the row's last region came first */
        if
        :: import[AT(me, ROW(id))] = id; mapped[me] = mapped[me] | 1 << id; request(MAPPED, id)
        :: !harmed -> harmed = true; request(UNMAPPABLE, id)
        fi
    :: kind == DROP && import[AT(me, ROW(id))] == id -> import_drop(ROW(id))
    :: kind == SWEEP -> import_drop(0); import_drop(1)
    :: (kind == LINKED || kind == UNMAPPABLE) && region[AT(me, ROW(id))] == id -> /* region_linked() */
        link[AT(me, ROW(id))] = (kind == LINKED -> id : link[AT(me, ROW(id))]);
#ifdef FIRST_USE_WAITS
        answered[AT(me, ROW(id))] = true
#endif
    :: else
    fi;
    kind = 0;
    id = 0
}

#define CAN_WITHDRAW(row) (!halted[me] && retired[AT(me, row)] && IS_IDLE(AT(me, row)))

proctype service(bit me)
{
    mtype kind;
    byte id;

end:
    do
    :: atomic { nempty(notices[me]) && !halted[me] && SERVES -> notice_take() }
    :: atomic { CAN_WITHDRAW(0) -> region_withdraw(AT(me, 0)) } /* region_withdraw_retired() */
    :: atomic { CAN_WITHDRAW(1) -> region_withdraw(AT(me, 1)) }
    od
}

/* regions_serve_add(), regions_serve_remove() and regions_serve_answer() */
inline request_serve()
{
    requests[me] ? kind, id;
    if
    :: kind == ADD ->
        assert(!cached[AT(me, ROW(id))]); /* or else the daemon would drop the client */
        cached[AT(me, ROW(id))] = id;
        state[AT(me, ROW(id))] = (gone[PEER] -> FAILED : OFFER_POSTED)
    :: kind == REMOVE ->
        assert(cached[AT(me, ROW(id))] == id);
        if
        :: !gone[PEER] && state[AT(me, ROW(id))] >= OFFERED && state[AT(me, ROW(id))] <= SETTLED ->
            notify(PEER, DROP, id)
        :: else
        fi;
        cached[AT(me, ROW(id))] = 0;
        state[AT(me, ROW(id))] = 0
    :: (kind == MAPPED || kind == UNMAPPABLE) && cached[AT(PEER, ROW(id))] == id ->
        assert(state[AT(PEER, ROW(id))] == OFFERED);
        if
        :: kind == MAPPED -> state[AT(PEER, ROW(id))] = ANSWER_POSTED
        :: else -> state[AT(PEER, ROW(id))] = FAILED; notify(PEER, UNMAPPABLE, id)
        fi
    :: else
    fi;
    kind = 0;
    id = 0
}

/* offer_send() and answer_send() */
#define IS_POSTED(row) (state[AT(me, row)] == OFFER_POSTED || state[AT(me, row)] == ANSWER_POSTED)

inline posted_send(row)
{
    if
    :: state[AT(me, row)] == OFFER_POSTED -> notify(PEER, OFFER, cached[AT(me, row)])
    :: else -> notify(me, LINKED, cached[AT(me, row)])
    fi;
    state[AT(me, row)]++
}

/* regions_forget() and regions_note_departure(). The status page is written before the sweep is sent. */
inline departure_note()
{
    gone[me] = true;
    peer_departed[PEER] = true;
    for (id : 0 .. ROWS - 1) {
        cached[AT(me, id)] = 0;
        state[AT(me, id)] = 0;
        state[AT(PEER, id)] = (cached[AT(PEER, id)] -> FAILED : 0)
    }
    id = 0;
    notify(PEER, SWEEP, 0)
}

/* The daemon's side of one client. Each step is atomic, as there is one control loop. */
proctype daemon(bit me)
{
    mtype kind;
    byte id;

end:
    do
    :: atomic { nempty(requests[me]) && !gone[me] -> request_serve() }
    :: atomic { IS_POSTED(0) -> posted_send(0) }
    :: atomic { IS_POSTED(1) -> posted_send(1) }
    :: atomic { dead[me] && !gone[me] -> departure_note() }
    od
}

/* What only the halted rank could read is cleared, which spares the search states that differ in nothing else. */
inline halt(rank)
{
    halted[rank] = true;
    for (index : AT(rank, 0) .. AT(rank, 1)) {
        generation[index] = 0; region[index] = 0; last_use[index] = 0; link[index] = 0;
        retired[index] = false; work[index] = 0; import[index] = 0
    }
    index = 0; enqueued[rank] = 0; completed[rank] = 0; mapped[rank] = 0;
    do
    :: notices[rank] ? _, _
    :: empty(notices[rank]) -> break
    od
}

inline harm(rank)
{
    harmed = true;
    if
    :: halt(rank)
    :: halt(rank); dead[rank] = true
    :: error[rank] = true
    fi
}

init
{
    byte index;

    atomic {
        run daemon(0);
        run daemon(1);
        run service(0);
        run service(1);
        run stream(0);
        run stream(1);
        run application(0);
        run application(1)
    }
    if
#ifndef NO_FAULT
    :: atomic { !harmed -> harm(0) }
    :: atomic { !harmed -> harm(1) }
#endif
    :: true -> /* no fault comes to end a hang */
        timeout;
        assert(completed[0] + completed[1] < 2 * OPERATIONS || !(mapped[0] | mapped[1]))
    fi
}
