/* The ring of native/channels/ and the wait of `Endpoint.until`, under the names they have there.
 *
 * The sizes and switches are those of `Scenario` in check.py. A message fills one slot and has one
 * block. Left out: `resize`, which holds every lock; a lock that is `Busy`, which changes nothing;
 * the shared_heap's own records; and the members' leases, for which each death is taken to be found.
 */

/* Cursors, each with its lock. Those of the readers follow the tail. */
#define TAIL 0
#define LOCKS (1 + READERS)
#define each_reader(r) for (r : 1 .. READERS)

#define POSITION(cursor) (cursor)
#define COUNT(cursor) (LOCKS + cursor)
#define SHUT_DOWN (2 * LOCKS)
#define RELEASED_LOCATIONS (SHUT_DOWN + 1)
#define MESSAGES_EVENT_COUNT (SHUT_DOWN + 1)
#define ROOM_EVENT_COUNT (SHUT_DOWN + 2)
/* How far the plain bytes have been written (for the tail) or read. */
#define BYTES(cursor) (SHUT_DOWN + 3 + cursor)
#define LOCATIONS (SHUT_DOWN + 3 + LOCKS)
#define LARGEST (SENDERS * MESSAGES)
#define PROCESSES (SENDERS + READERS * RECEIVERS)

#include "memory.pml"

/* Under the cursors' locks. */
byte intended_position[LOCKS], intended_count[LOCKS];
byte other_position[LOCKS], other_count;
byte references[LARGEST];

/* A event_count's word is kept as its lowest bit. Each process has the event_count that it has a epoch of, and
 * whether the word has moved on since. */
byte epoch[PROCESSES];
bool was_notified[PROCESSES], asleep[PROCESSES];

/* The same for the exclusive word, which only sequentially consistent steps touch. */
bool is_armed[2], is_counted[PROCESSES], has_moved[PROCESSES];
#define armed_of(event_count) is_armed[(event_count) - MESSAGES_EVENT_COUNT]
#define waits_on(p, event_count) (is_counted[p] && epoch[p] == event_count)

#define READER_OF(process) (1 + (process - SENDERS) / RECEIVERS)
#define backlog(r) (latest[POSITION(TAIL)] - latest[POSITION(r)])
#define admits(position, count) \
  (latest[POSITION(TAIL)] == position || latest[COUNT(TAIL)] - count < CAPACITY)
#define fits (latest[POSITION(TAIL)] - other_position[TAIL] < SLOTS)

mtype = { served, refused, again, shut_down };

/* spin reports a failure by its expression, so each is given a name. */
#define check(name, condition) name = (condition); assert(name)
hidden byte bytes_are_there, block_is_there, slot_is_free, within_capacity, never_full;
hidden byte nothing_is_left, sleeps_with_cause, counts_are_right, no_block_is_leaked;
hidden byte at_rest, is_full, places;

inline count_places(message) {
  places = 0;
  each_reader(i) {
    places = places + (latest[POSITION(i)] <= message && message < latest[POSITION(TAIL)])
  }
}

/* The time limit would hide a lost wake-up. So it counts only after a death, and then only as for a
 * task, which stays asleep unless the event_count has rung. */
#define is_awake(p) (!asleep[p] || (deaths > 0 && was_notified[p]))

/* What has to hold once every process has ended or is asleep. */
inline judge() {
  d_step {
    at_rest = true;
    is_full = false;
    each_process(j) { at_rest = at_rest && (finished[j] || !is_awake(j)) }
    each_reader(j) { is_full = is_full || backlog(j) >= CAPACITY }
    if
    :: at_rest ->
       each_process(j) {
         check(sleeps_with_cause, !asleep[j] || (!latest[SHUT_DOWN] &&
           (epoch[j] == ROOM_EVENT_COUNT -> is_full : backlog(READER_OF(j)) == 0)))
       }
       for (j : TAIL .. READERS) {
         check(counts_are_right, latest[COUNT(j)] == latest[POSITION(j)])
       }
       for (j : 0 .. LARGEST - 1) {
         count_places(j);
         check(no_block_is_leaked, references[j] == places)
       }
    :: else
    fi;
    j = 0
  }
}

/* --- EventCount --- */

inline arm(event_count) {
  yield;
  write(event_count, 1);
  epoch[_pid] = event_count;
  fence() /* in arm */
}

inline drop_epoch() {
  epoch[_pid] = 0; was_notified[_pid] = false; is_counted[_pid] = false; has_moved[_pid] = false
}

inline move_exclusive_word(event_count) {
  each_process(i) { has_moved[i] = has_moved[i] || waits_on(i, event_count) }
}

inline wake_one(event_count) {
  yield;
  if
  :: d_step { armed_of(event_count); armed_of(event_count) = false; move_exclusive_word(event_count) }
     mortal();
     yield;
     do
     :: chosen < PROCESSES - 1 -> chosen++
     :: break
     od;
     skip;
     d_step {
       each_process(i) {
         j = (chosen + i) % PROCESSES;
         if
         :: !is_done && asleep[j] && waits_on(j, event_count) -> asleep[j] = false; is_done = true
         :: else
         fi
       }
       chosen = 0; is_done = false
     }
  :: else
  fi
}

inline wake_ordinary(event_count) {
#if SLEEPS
  fence(); /* in notify */
  load(event_count, armed, RELAXED);
  if
  :: d_step {
       armed;
       start_again(event_count);
       each_process(i) { was_notified[i] = was_notified[i] || epoch[i] == event_count }
       armed = false
     }
     mortal();
     yield;
     each_process(i) { asleep[i] = asleep[i] && (epoch[i] != event_count || is_counted[i]) }
  :: else
  fi;
#endif
  skip
}

inline notify_one(event_count) {
  wake_ordinary(event_count);
#if EXCLUSIVE
  wake_one(event_count)
#endif
}

inline notify(event_count) {
  wake_ordinary(event_count);
#if EXCLUSIVE
  yield;
  move_exclusive_word(event_count);
  each_process(i) { asleep[i] = asleep[i] && !waits_on(i, event_count) }
#endif
}

inline sleep(event_count) {
#if EXCLUSIVE
  yield;
  is_counted[_pid] = true; armed_of(event_count) = true;
#endif
  yield;
  asleep[_pid] = !was_notified[_pid] && !has_moved[_pid];
  judge();
  yield_until(is_awake(_pid));
  asleep[_pid] = false;
  drop_epoch();
#if EXCLUSIVE
  mortal();
  armed_of(event_count) = true; /* again */
  fence();
  load(COUNT(1), position, ACQUIRE); load(COUNT(TAIL), count, ACQUIRE);
  count = (count > position -> count - position : 0);
  if
  :: (_pid < SENDERS -> CAPACITY > count + 1 : count > 1) -> position = 0; count = 0; wake_one(event_count)
  :: else -> position = 0; count = 0
  fi
#endif
}

inline after_refusal(event_count) {
  if
  :: !SLEEPS
  :: SLEEPS && epoch[_pid] == 0 -> arm(event_count) /* and look once more */
  :: else -> sleep(event_count)
  fi
}

/* --- Cursor --- */

inline store_counts(cursor) { store(COUNT(cursor), intended_count[cursor], RELEASE) }

inline guard(cursor) {
  lock(cursor, damaged);
  if
  :: damaged && intended_position[cursor] == latest[POSITION(cursor)] -> store_counts(cursor)
  :: else
  fi;
  damaged = false
}

inline commit(cursor) {
  mortal();
  intended_position[cursor] = latest[POSITION(cursor)] + 1;
  mortal();
  intended_count[cursor] = latest[COUNT(cursor)] + 1;
  store(POSITION(cursor), intended_position[cursor], RELEASE);
  store_counts(cursor)
}

inline load_totals(cursor) {
  load(COUNT(cursor), count, ACQUIRE); load(POSITION(cursor), position, ACQUIRE)
}

/* --- Ring --- */

inline advance(cursor) {
  check(bytes_are_there, seen(MINE, BYTES(TAIL)) > latest[POSITION(cursor)]);
  check(block_is_there, references[latest[POSITION(cursor)]] > 0);
  write(BYTES(cursor), latest[POSITION(cursor)] + 1);
  commit(cursor);
  mortal();
  references[latest[POSITION(cursor)] - 1]--
}

inline make_room() {
#if DROPS
  each_reader(r) {
    load_totals(r);
    if
    :: !admits(position, count) ->
       guard(r);
       do
       :: !admits(latest[POSITION(r)], latest[COUNT(r)]) -> advance(r)
       :: else -> break
       od;
       unlock(r)
    :: else
    fi
  }
#endif
  each_reader(r) {
    load_totals(r);
    if
    :: r == 1 || position < least_position -> least_position = position; least_count = count
    :: else
    fi
  }
  other_position[TAIL] = least_position;
  mortal();
  other_count = least_count;
  position = 0; count = 0; least_position = 0; least_count = 0
}

inline put() {
  guard(TAIL);
  if
  :: latest[SHUT_DOWN] -> outcome = shut_down
  :: else ->
     if
     :: !admits(other_position[TAIL], other_count) || !fits -> make_room()
     :: else
     fi;
     outcome = (!admits(other_position[TAIL], other_count) -> refused : (fits -> served : again))
  fi;
  if
  :: outcome == served ->
     d_step {
       each_reader(i) {
         check(slot_is_free, seen(MINE, BYTES(i)) + SLOTS > latest[POSITION(TAIL)]);
         check(within_capacity, backlog(i) < CAPACITY)
       }
       references[latest[POSITION(TAIL)]] = references[latest[POSITION(TAIL)]] + READERS;
       write(BYTES(TAIL), latest[POSITION(TAIL)] + 1)
     }
     commit(TAIL);
     unlock(TAIL);
     notify_one(MESSAGES_EVENT_COUNT)
  :: else -> unlock(TAIL)
  fi
}

inline take(cursor) {
  guard(cursor);
  if
  :: latest[POSITION(cursor)] >= other_position[cursor] ->
     load(SHUT_DOWN, is_shut, ACQUIRE); load(POSITION(TAIL), other_position[cursor], ACQUIRE)
  :: else
  fi;
  if
  :: latest[POSITION(cursor)] < other_position[cursor] ->
     advance(cursor);
     unlock(cursor);
     notify_one(ROOM_EVENT_COUNT);
     outcome = served
  :: else ->
     check(nothing_is_left, !is_shut || backlog(cursor) == 0);
     outcome = (is_shut -> shut_down : refused);
     unlock(cursor)
  fi;
  is_shut = false
}

inline recover() {
  for (r : TAIL .. READERS) { guard(r) }
  for (j : 0 .. LARGEST - 1) { count_places(j); references[j] = places }
  notify(MESSAGES_EVENT_COUNT); notify(ROOM_EVENT_COUNT); /* in recover */
  for (r : TAIL .. READERS) { unlock(r) }
}

/* --- Processes --- */

inline send() {
  do
  :: sent < MESSAGES ->
     put();
     if
     :: outcome == served -> sent++; drop_epoch()
     :: outcome == refused -> check(never_full, !DROPS); after_refusal(ROOM_EVENT_COUNT)
     :: outcome == again
     :: outcome == shut_down -> break
     fi
  :: sent == MESSAGES -> break
  :: sent == MESSAGES && _pid == 0 && SHUTS_DOWN ->
     guard(TAIL);
     store(SHUT_DOWN, 1, RELEASE);
     notify(MESSAGES_EVENT_COUNT); notify(ROOM_EVENT_COUNT); /* in shut_down */
     unlock(TAIL);
     break
  od
}

inline receive() {
  do
  :: take(READER_OF(_pid));
     if
     :: outcome == served -> drop_epoch()
     :: outcome == served && EXCLUSIVE -> break /* and leave the rest to those who sleep */
     :: outcome == refused -> after_refusal(MESSAGES_EVENT_COUNT)
     :: outcome == shut_down -> break
     fi
  od
}

active [PROCESSES] proctype member() {
  byte sent, chosen, r, position, count, least_position, least_count;
  bool armed, is_done, damaged, is_shut;
  mtype outcome;
  atomic {
    if
    :: _pid < SENDERS -> send()
    :: else -> receive()
    fi;
    goto gone;
killed: /* It now stands for the member whose sweep finds the death, and may die as well. */
    deaths++;
    hand_on_locks();
    drop_epoch();
    sent = 0; position = 0; count = 0; least_position = 0; least_count = 0;
    damaged = false; is_shut = false; outcome = 0;
    recover();
gone:
    drop_epoch();
    sent = 0; outcome = 0;
    finished[_pid] = true;
    judge();
    false
  }
}
