/*
 * The work queue (ipc/queue.h): writers that share one ring, the daemon's worker, and a transport that
 * ends transfers in any order or loses one. Comments name the code that each part stands for.
 *
 * It shows that WQEs are executed once each, whole and in ticket order, that `completed` covers only
 * what has landed, and that every writer ends: none sleeps on a worker that sleeps on it, or on a failure.
 *
 * Memory is sequentially consistent here. A loop that polls is a guard, so a hang is an invalid end state.
 */
#define WRITERS 2
#ifndef TICKETS
#define TICKETS 4
#endif
#define SLOTS 2
/* Stamps come round too, after 2^31 tickets in the code. */
#define STAMP(ticket) ((ticket) % 4 | 128)

/* struct queue_page. A slot's body is one word that names its ticket, and is accessed apart from its stamp. */
byte body[SLOTS], stamp[SLOTS], completed;
bool armed, failure;

/* struct ferry_tickets, the rank's error word, and the socket that is the doorbell. */
byte tickets, completed_copy;
bool error, doorbell;

/* Kernels do not ring, and the worker then wakes by its timer. */
bool polled;

/* The daemon's struct queue. Tickets from `first` up to `taken` are in flight. */
byte taken, first;
bool failed;
#define FLYING 0
#define DONE 1
#define LOST 2
byte flight[SLOTS];

/* One thing may go wrong in a run. */
bool harmed;

#define IS_WRITTEN (stamp[taken % SLOTS] == STAMP(taken))
#define CAN_RETIRE (first < taken && flight[first % SLOTS] != FLYING)

/* ferry_queue_has_room(), in the loop of lane_post() or of a kernel. Racing writers may set the copy back. */
inline room_await()
{
    do
    :: ticket < completed_copy + SLOTS -> break
    :: else ->
        seen = completed;
        atomic {
            completed_copy = seen;
            if
            :: ticket < seen + SLOTS -> seen = 0; break
            :: else -> seen = 0
            fi
        }
        if
        :: ticket < completed + SLOTS
        :: error -> goto ended
        fi
    od
}

/* ferry_queue_write() */
inline slot_write()
{
#ifdef STAMP_FIRST
    stamp[ticket % SLOTS] = STAMP(ticket);
    body[ticket % SLOTS] = ticket + 1
#else
    body[ticket % SLOTS] = ticket + 1;
    stamp[ticket % SLOTS] = STAMP(ticket)
#endif
}

/* queue_ring() */
inline ring()
{
    if
    :: atomic { !polled && armed -> armed = false }; doorbell = true
    :: else
    fi
}

/* Posts any share of the WQEs, and waits for the last as gin_test() does. */
proctype writer()
{
    byte ticket, seen;

    do
    :: atomic { tickets < TICKETS && !error -> ticket = tickets; tickets++ }
#ifndef NO_BACK_PRESSURE
        room_await();
#endif
        slot_write();
        ring()
    :: tickets == TICKETS && completed > ticket -> break
    :: error -> break
    od;
ended:
    ticket = 0
}

/* inflight_retire() and loss_resolve(): after a loss, no ticket completes. */
inline inflight_retire()
{
    do
    :: CAN_RETIRE ->
        lost = lost || flight[first % SLOTS] == LOST;
        failed = failed || lost;
        if
        :: !lost -> assert(completed == first && flight[first % SLOTS] == DONE); completed++
        :: else
        fi;
        flight[first % SLOTS] = FLYING;
        first++
    :: else -> break
    od
}

/* wqe_take(), once the stamp has been seen. The WQE may be refused. */
inline wqe_take()
{
    if
    :: assert(body[taken % SLOTS] == taken + 1 && taken - first < SLOTS); taken++
    :: !harmed -> harmed = true; failed = true
    fi
}

/* worker_sleep() and queues_arm(). With work in flight, or a polled queue, the sleep has a timeout. */
inline worker_sleep()
{
    armed = true;
    if
#ifndef NO_LAST_LOOK
    :: !failed && IS_WRITTEN
    :: else ->
#else
    :: true ->
#endif
end_asleep:
        doorbell || CAN_RETIRE || (polled && !failed && IS_WRITTEN)
    fi;
    armed = false
}

/* worker_run() and queue_poll(). It may sleep after any poll in which it did nothing. */
proctype worker()
{
    bool lost;

    do
    :: atomic { doorbell -> doorbell = false }
    :: atomic { CAN_RETIRE -> inflight_retire() }
    :: !failed && IS_WRITTEN -> atomic { wqe_take() }
    :: atomic { failed && first == taken && !failure -> error = true; failure = true } /* publishes the failure */
    :: else -> worker_sleep()
    od
}

/* At most SLOTS transfers fly. */
proctype transport()
{
end:
    do
    :: d_step { first < taken && flight[first % SLOTS] == FLYING -> flight[first % SLOTS] = DONE }
    :: d_step { first + 1 < taken && flight[(first + 1) % SLOTS] == FLYING -> flight[(first + 1) % SLOTS] = DONE }
    :: d_step { !harmed && first < taken && flight[first % SLOTS] == FLYING -> harmed = true; flight[first % SLOTS] = LOST }
    od
}

init
{
    byte started;

    atomic {
        if
        :: polled = true
        :: polled = false
        fi;
        run worker();
        run transport();
        do
        :: started < WRITERS -> run writer(); started++
        :: else -> break
        od
    }
    /* Another thread may abort the communicator. If it were bound to, it would end every hang. */
end:
    if
    :: atomic { !harmed -> harmed = true; error = true }
    :: atomic { !harmed -> harmed = true }
    fi
}
