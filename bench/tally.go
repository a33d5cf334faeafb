package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

// stall is the silence after which the missing messages count as lost.
const stall = 15 * time.Second

var errPlanned = errors.New("a planned failure")

// A body begins with its number, so that every arrival can be checked off.
func number(body []byte) int       { return int(binary.LittleEndian.Uint64(body)) }
func setNumber(body []byte, n int) { binary.LittleEndian.PutUint64(body, uint64(n)) }
func failsOnce(n int) bool         { return n%100 == 50 }

// A counter has its cache lines to itself, or counting would slow whatever lies beside it.
type counter struct {
	atomic.Int64
	_ [120]byte
}

// A tally checks off the messages numbered from 0.
type tally struct {
	seen, failed     []atomic.Bool
	arrived, repeats atomic.Int64
	// complete is closed when arrived reaches want.
	want     int64
	complete chan struct{}
	// progress is what wait has seen of arrived.
	progress []mark
}

type mark struct {
	at      time.Time
	arrived int64
}

func newTally(size int) *tally {
	return &tally{seen: make([]atomic.Bool, size), failed: make([]atomic.Bool, size), want: int64(size), complete: make(chan struct{})}
}

func (t *tally) add(n int) {
	if t.seen[n].Swap(true) {
		t.repeats.Add(1)
	} else if t.arrived.Add(1) == t.want {
		close(t.complete)
	}
}

// firstTry reports true once for each message.
func (t *tally) firstTry(n int) bool { return !t.failed[n].Swap(true) }

// wait returns when all have arrived, or at the first arrival after limit: a
// slow client is cut short, and only one that has stopped has lost messages.
func (t *tally) wait(ctx context.Context, limit time.Duration) error {
	began, moved, last := time.Now(), time.Now(), t.arrived.Load()
	t.progress = []mark{{began, last}}
	for tick := time.Tick(20 * time.Millisecond); ; {
		select {
		case <-t.complete:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		case now := <-tick:
			switch n := t.arrived.Load(); {
			case n > last && now.Sub(began) > limit:
				return nil
			case n > last:
				last, moved = n, now
				t.progress = append(t.progress, mark{time.Now(), n})
			case now.Sub(moved) > stall:
				return fmt.Errorf("only %d of %d messages arrived", n, t.want)
			}
		}
	}
}

// steadyRate is the rate after the first third of the messages, just as wait
// returns. It leaves out connecting, and the ramp of a client that starts slowly.
func (t *tally) steadyRate() float64 {
	all, from := t.arrived.Load(), t.progress[0]
	for _, m := range t.progress {
		if m.arrived <= all/3 {
			from = m
		}
	}
	return float64(all-from.arrived) / time.Since(from.at).Seconds()
}

func (t *tally) record(s sample) {
	s["arrived"], s["repeats"] = float64(t.arrived.Load()), float64(t.repeats.Load())
}

// background runs a consumer. The context ends if it fails, and stop waits for it.
func background(ctx context.Context, consume func(context.Context) error) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		cancel(consume(ctx))
	}()
	return ctx, func() { cancel(nil); <-done }
}
