/* Shared memory as C++ defines it, which allows all that aarch64 does, and deaths at any step.
 *
 * Every location only counts up, so a *view* is the least value that may still be read from each.
 * A load returns anything from there to the latest store. Views pass from a release to its acquire,
 * through locks, and through the one view that all sequentially consistent fences share.
 *
 * No load here reads from a later store, as one on aarch64 can. That matters only to plain bytes,
 * for which ring.pml demands happens-before instead.
 */

#define RELAXED false
#define ACQUIRE true
#define RELEASE true

#define OF_FENCES 0
#define OF_LOCK(lock) (1 + lock)
#define OF_STORE(location, value) (1 + LOCKS + (location) * LARGEST + value - 1)
#define OF_PROCESS(p) (OF_STORE(RELEASED_LOCATIONS, 0) + p)
#define VIEWS OF_PROCESS(PROCESSES)
#define MINE OF_PROCESS(_pid)
#define each_process(p) for (p : 0 .. PROCESSES - 1)
#define seen(view, location) views[(view) * LOCATIONS + location]

byte latest[LOCATIONS];
byte views[VIEWS * LOCATIONS];
byte holder[LOCKS]; /* a _pid, plus 1 */
bool orphaned[LOCKS], finished[PROCESSES];
byte deaths;
hidden byte i, j, floor;

inline merge(into, from) {
  for (i : 0 .. LOCATIONS - 1) {
    seen(into, i) = (seen(from, i) > seen(into, i) -> seen(from, i) : seen(into, i))
  }
  i = 0
}

/* What every process has seen need not be passed on. To forget it makes many states one. */
inline forget() {
  d_step {
    for (i : 0 .. LOCATIONS - 1) {
      floor = latest[i];
      each_process(j) {
        seen(OF_PROCESS(j), i) = (finished[j] -> latest[i] : seen(OF_PROCESS(j), i));
        floor = (seen(OF_PROCESS(j), i) < floor -> seen(OF_PROCESS(j), i) : floor)
      }
      for (j : 0 .. OF_PROCESS(0) - 1) { seen(j, i) = (seen(j, i) > floor -> seen(j, i) : 0) }
    }
    i = 0
  }
}

/* A process is one atomic sequence, which blocks here and so lets any other go first. Steps that
 * nobody else can observe then cost no states. */
inline yield_until(condition) { skip; forget(); timeout && condition }
#define yield yield_until(true)

inline mortal() {
  if
  :: deaths < KILLS -> goto killed
  :: true
  fi
}

/* The kernel completes a process's stores before it hands on its robust mutexes. */
inline hand_on_locks() {
  d_step {
    for (j : 0 .. LOCKS - 1) {
      if
      :: holder[j] == _pid + 1 -> merge(OF_LOCK(j), MINE); holder[j] = 0; orphaned[j] = true
      :: else
      fi
    }
    j = 0
  }
}

inline write(location, value) { latest[location] = value; seen(MINE, location) = latest[location] }

/* For a read-modify-write that sets a location back to 0. */
inline start_again(location) {
  latest[location] = 0;
  for (i : 0 .. VIEWS - 1) { seen(i, location) = 0 }
}

inline store(location, value, order) {
  mortal();
  yield;
  d_step {
    write(location, value);
    if
    :: order -> merge(OF_STORE(location, value), MINE)
    :: else
    fi
  }
}

/* To die before a load is the same as to die after it. */
inline load(location, result, order) {
  yield;
  do
  :: seen(MINE, location) < latest[location] -> seen(MINE, location)++
  :: break
  od;
  result = seen(MINE, location);
  d_step {
    if
    :: order && result > 0 -> merge(MINE, OF_STORE(location, result))
    :: else
    fi
  }
}

inline fence() {
  mortal();
  yield;
  d_step { merge(MINE, OF_FENCES); merge(OF_FENCES, MINE) }
}

inline lock(which, damaged) {
  yield_until(holder[which] == 0);
  d_step {
    holder[which] = _pid + 1;
    merge(MINE, OF_LOCK(which));
    damaged = orphaned[which];
    orphaned[which] = false
  }
}

inline unlock(which) {
  mortal();
  d_step { merge(OF_LOCK(which), MINE); holder[which] = 0 }
}
