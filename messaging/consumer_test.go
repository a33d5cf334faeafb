package messaging_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/ferry/ferry/messaging"
)

func TestWindowFollowsTheHandlersSpeed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const total = 30_000
		bus := open(t, single(messaging.Subscription{}))
		publish(t, bus, total, messaging.Message{})
		var handled, pause atomic.Int64
		pause.Store(int64(time.Millisecond))
		subscribe(t, bus, func(context.Context, *messaging.Delivery) error {
			time.Sleep(time.Duration(pause.Load()))
			handled.Add(1)
			return nil
		})
		held := func() int64 { synctest.Wait(); return total - handled.Load() - backlog(t, bus) }

		time.Sleep(500 * time.Millisecond)
		if got := held(); got < 1000 {
			t.Errorf("with a 1ms handler it holds %d messages, want at least 1000", got)
		}
		pause.Store(int64(time.Second))
		time.Sleep(4 * time.Second)
		if got := held(); got > 32 {
			t.Errorf("with a 1s handler it holds %d messages, want at most 32", got)
		}
	})
}

func TestAFewQuickMessagesDoNotTakeTheWholeBacklog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const total = 2000
		bus := open(t, single(messaging.Subscription{Concurrency: 4}))
		publish(t, bus, total, messaging.Message{})
		var calls atomic.Int64
		gate := make(chan struct{})
		defer close(gate)
		subscribe(t, bus, func(context.Context, *messaging.Delivery) error {
			if calls.Add(1) > 8 {
				<-gate
			}
			return nil
		})
		synctest.Wait()
		if taken := total - backlog(t, bus); taken > 200 {
			t.Errorf("after 8 quick messages it has taken %d, want at most 200", taken)
		}
	})
}

func TestARetryInPlaceKeepsNoLargerMessagesBuffer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const rounds, small = 10, 70 << 10
		bus := open(t, single(messaging.Subscription{Ordered: true, Concurrency: 1}))
		for i := range rounds {
			publish(t, bus, 1, messaging.Message{Body: make([]byte, 2<<20)})
			publish(t, bus, 1, messaging.Message{OrderingKey: strconv.Itoa(i), Body: make([]byte, small)})
		}
		var retried atomic.Int64
		subscribe(t, bus, func(_ context.Context, d *messaging.Delivery) error {
			switch {
			case len(d.Body) != small:
			case d.Attempt == 1:
				return errors.New("once more")
			case cap(d.Body) <= 2*small:
				retried.Add(1)
			}
			return nil
		})
		time.Sleep(time.Minute)
		if retried.Load() != rounds {
			t.Errorf("%d of %d retries came in a buffer of about their size", retried.Load(), rounds)
		}
	})
}

// Sizes on both sides of those at which the core and the memory broker share and reuse buffers.
func TestARetryHasItsOwnBodyWhateverTheSize(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := open(t, single(messaging.Subscription{Concurrency: 2}))
		bodyOf := func(id string) []byte {
			size, _ := strconv.Atoi(id[1:])
			return bytes.Repeat([]byte(id[:1]), size)
		}
		var sent, intact atomic.Int64
		for letter := 'a'; letter <= 'z'; letter++ {
			for _, size := range []int{0, 1 << 20, 900, 64 << 10, 1100, 64<<10 + 1, 1} {
				id := string(letter) + strconv.Itoa(size)
				publish(t, bus, 1, messaging.Message{ID: id, Headers: map[string]string{"id": id}, Body: bodyOf(id)})
				sent.Add(1)
			}
		}
		subscribe(t, bus, func(_ context.Context, d *messaging.Delivery) error {
			if d.Headers["id"] != d.ID || !bytes.Equal(d.Body, bodyOf(d.ID)) {
				t.Errorf("attempt %d of %s has another body or header", d.Attempt, d.ID)
			}
			clear(d.Body)
			clear(d.Headers)
			if d.Attempt == 1 && d.ID[0]%2 == 0 {
				return errors.New("once more")
			}
			intact.Add(1)
			return nil
		})
		time.Sleep(time.Minute)
		if intact.Load() != sent.Load() {
			t.Errorf("%d of %d messages were handled", intact.Load(), sent.Load())
		}
	})
}

func TestHeldBytesAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := open(t, single(messaging.Subscription{}))
		publish(t, bus, 32, messaging.Message{Body: make([]byte, 8<<20)})
		gate := make(chan struct{})
		subscribe(t, bus, func(context.Context, *messaging.Delivery) error { <-gate; return nil })
		synctest.Wait()
		if left := backlog(t, bus); left < 20 {
			t.Errorf("it holds %d bodies of 8 MiB, want at most 12", 32-left)
		}
		close(gate)
		synctest.Wait()
		if left := backlog(t, bus); left != 0 {
			t.Errorf("%d messages were never taken", left)
		}
	})
}

func TestHandlerContextEndsAtTheTimeoutAndAfterTheCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := open(t, single(messaging.Subscription{Timeout: time.Second, Retry: messaging.Retry{Attempts: 2}}))
		kept := make(chan context.Context, 1)
		subscribe(t, bus, func(ctx context.Context, d *messaging.Delivery) error {
			if d.Attempt == 2 {
				kept <- ctx
				return nil
			}
			start := time.Now()
			child, cancel := context.WithCancel(ctx)
			defer cancel()
			<-child.Done()
			if time.Since(start) != time.Second || !errors.Is(context.Cause(child), context.DeadlineExceeded) {
				t.Errorf("it ended after %s with %v, want the deadline after 1s", time.Since(start), context.Cause(child))
			}
			return ctx.Err()
		})
		publish(t, bus, 1, messaging.Message{})
		ctx := <-kept
		synctest.Wait()
		if !errors.Is(ctx.Err(), context.Canceled) {
			t.Errorf("after the call its error is %v, want Canceled", ctx.Err())
		}
	})
}

func TestAHandlerThatEndsItsGoroutineCostsAnAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := open(t, single(messaging.Subscription{Concurrency: 1, Retry: messaging.Retry{Attempts: 3}}))
		subscribe(t, bus, func(context.Context, *messaging.Delivery) error { runtime.Goexit(); return nil })
		publish(t, bus, 2, messaging.Message{})
		time.Sleep(time.Minute)
		if dead := letters(t, bus); len(dead) != 2 || dead[0].Attempt != 3 {
			t.Errorf("got the letters %+v, want 2 after 3 attempts", dead)
		}
	})
}

func TestAWrongIndexInABatchErrorAcksNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bus := open(t, single(messaging.Subscription{Retry: messaging.Retry{Attempts: 1}}))
		publish(t, bus, 3, messaging.Message{})
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		must(t, bus.SubscribeBatch(ctx, "work", messaging.BatchOptions{}, func(_ context.Context, batch []*messaging.Delivery) error {
			return messaging.BatchError{len(batch): errBroken}
		}))
		if dead := letters(t, bus); len(dead) != 3 {
			t.Errorf("got %d dead letters, want 3", len(dead))
		}
	})
}

func TestRunStopsAllWhenOneFails(t *testing.T) {
	bus := open(t, single(messaging.Subscription{}))
	h := func(context.Context, *messaging.Delivery) error { return nil }
	wantMistake(t, bus.Run(t.Context(), map[string]messaging.Handler{"work": h, "worc": h}), `did you mean "work"`)
}

// Whatever the handlers do and whenever subscribers stop, each key is serial and in order, and nothing is lost.
func TestOrderHoldsThroughFailuresAndRestarts(t *testing.T) {
	property := func(t *rapid.T) {
		type script struct {
			key, failures int
			takes         time.Duration
		}
		scripts := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) script {
			return script{
				key: rapid.IntRange(0, 3).Draw(t, "key"), failures: rapid.IntRange(0, 2).Draw(t, "failures"),
				takes: time.Duration(rapid.IntRange(0, 3000).Draw(t, "takes")) * time.Millisecond,
			}
		}), 1, 40).Draw(t, "messages")
		restarts := rapid.SliceOfN(rapid.IntRange(0, 5000), 0, 12).Draw(t, "restarts")
		rapid.SyncTest(t, func(t *rapid.T) {
			bus, err := messaging.Open(t.Context(), single(messaging.Subscription{Ordered: true, Concurrency: 3}), messaging.WithDrainTimeout(time.Second))
			if err != nil {
				t.Fatal(err)
			}
			var (
				mu        sync.Mutex
				running   [4]bool
				got, want [4][]int
				faults    []string
			)
			for i, s := range scripts {
				want[s.key] = append(want[s.key], i)
				if err := bus.Publish(t.Context(), "events", messaging.Message{ID: strconv.Itoa(i), OrderingKey: strconv.Itoa(s.key)}); err != nil {
					t.Fatal(err)
				}
			}
			handler := func(ctx context.Context, d *messaging.Delivery) error {
				i, _ := strconv.Atoi(d.ID)
				s := &scripts[i]
				mu.Lock()
				if running[s.key] {
					faults = append(faults, fmt.Sprint("two of key ", s.key, " ran at once"))
				}
				running[s.key] = true
				mu.Unlock()
				select {
				case <-time.After(s.takes):
				case <-ctx.Done():
				}
				mu.Lock()
				defer mu.Unlock()
				running[s.key] = false
				if s.failures--; s.failures >= 0 || ctx.Err() != nil {
					return errBroken
				}
				got[s.key] = append(got[s.key], i)
				return nil
			}
			var subscribers sync.WaitGroup
			for _, life := range append(restarts, 3_600_000) {
				lasts := time.Duration(life) * time.Millisecond
				subscribers.Go(func() {
					ctx, cancel := context.WithTimeout(t.Context(), lasts)
					defer cancel()
					_ = bus.Subscribe(ctx, "work", handler)
				})
				time.Sleep(lasts / 2)
			}
			subscribers.Wait()
			if err := bus.Close(t.Context()); err != nil || len(faults) > 0 || !slices.EqualFunc(got[:], want[:], slices.Equal) {
				t.Fatalf("got %v, %v and %v; want %v", got, faults, err, want)
			}
		})
	}
	rapid.Check(t, property)
}
