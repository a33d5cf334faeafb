package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// A trial is a cell while it runs.
type trial struct {
	*cell
	client *client
	sample sample
}

func (t *trial) run(ctx context.Context) (err error) {
	switch t.Work {
	case "feature":
		return t.feature(ctx)
	case "subscriptions":
		return t.subscriptions(ctx)
	}
	if t.client, err = t.open(ctx); err != nil {
		return err
	}
	defer t.client.close()
	return map[string]func(context.Context) error{
		"publish": t.publish, "drain": t.fillAndDrain, "cycle": t.cycle, "flow": t.flow,
		"latency": t.latency, "paced": t.paced, "replicas": t.replicas, "shift": t.workShift,
	}[t.Work](ctx)
}

func randomBodies(n, size int) [][]byte {
	all := make([]byte, n*size)
	_, _ = rand.Read(all) // never fails
	return slices.Collect(slices.Chunk(all, size))
}

// A source publishes numbered messages from several goroutines, each of which waits for its call.
type source struct {
	publish func(context.Context, [][]byte) error
	bodies  [][][]byte // a batch for each goroutine
	sent    int
}

func newSource(cl *client, publishers, batch, size int) *source {
	return &source{publish: cl.publish, bodies: slices.Collect(slices.Chunk(randomBodies(publishers*batch, size), batch))}
}

// send publishes count more messages, or as many as it has begun within limit.
func (s *source) send(ctx context.Context, count int, limit time.Duration) (int, time.Duration, error) {
	var next counter
	var late atomic.Bool
	began := time.Now()
	defer time.AfterFunc(limit, func() { late.Store(true) }).Stop()
	g, ctx := errgroup.WithContext(ctx)
	for _, batch := range s.bodies {
		g.Go(func() error {
			ctx, cancel := context.WithCancel(ctx) // each caller has its own, as a request does
			defer cancel()
			for !late.Load() {
				first := int(next.Add(int64(len(batch)))) - len(batch)
				if first >= count {
					break
				}
				some := batch[:min(len(batch), count-first)]
				for i, body := range some {
					setNumber(body, s.sent+first+i)
				}
				if err := s.publish(ctx, some); err != nil {
					return err
				}
			}
			return nil
		})
	}
	err := g.Wait()
	n := min(int(next.Load()), count)
	s.sent += n
	return n, time.Since(began), err
}

// send measures publishing, after a warm-up, and returns how many messages it stored in all.
func (t *trial) send(ctx context.Context) (int, error) {
	s := newSource(t.client, t.Publishers, t.Batch, t.Body)
	if _, _, err := s.send(ctx, max(t.Count/20, t.Publishers), t.Time/10); err != nil {
		return 0, err
	}
	err := t.phase("publish", func() (int, time.Duration, error) { return s.send(ctx, t.Count, t.Time) })
	return s.sent, err
}

// publish measures publishing, and checks that the broker has what it confirmed.
func (t *trial) publish(ctx context.Context) error {
	sent, err := t.send(ctx)
	if err != nil {
		return err
	}
	stored, err := t.stage().count(ctx, t.cell)
	if err == nil && stored != sent {
		err = fmt.Errorf("%d messages were confirmed, and the broker has %d", sent, stored)
	}
	t.sample["arrived"] = float64(stored)
	return err
}

// cycle measures publishing, and then draining the same messages.
func (t *trial) cycle(ctx context.Context) error {
	sent, err := t.send(ctx)
	if err != nil {
		return err
	}
	return t.drain(ctx, sent)
}

func (t *trial) fillAndDrain(ctx context.Context) error {
	if err := t.fill(ctx); err != nil {
		return err
	}
	return t.drain(ctx, t.Count)
}

// fill makes a backlog of Count messages as the client would write them. For a
// peer the ceiling does it, which saves time.
func (t *trial) fill(ctx context.Context) (err error) {
	filler := t.client
	if !isFerry(t.Client) {
		if filler, err = t.stage().peers["ceiling"](ctx, t.cell); err != nil {
			return err
		}
		defer filler.close()
	}
	_, _, err = newSource(filler, 8, 500, t.Body).send(ctx, t.Count, patience)
	return err
}

// drain measures from subscribing to the last handler. Its CPU includes the last acks.
func (t *trial) drain(ctx context.Context, backlog int) error {
	tally := newTally(backlog)
	if t.Failing { // the clock stops at the last healthy message
		for n := range backlog {
			if failsOnce(n) {
				tally.want--
			}
		}
	}
	defer tally.record(t.sample)
	err := t.phase("drain", func() (int, time.Duration, error) {
		began := time.Now()
		ctx, stop := t.consume(ctx, func(body []byte) error {
			if t.Handler > 0 {
				time.Sleep(t.Handler)
			}
			switch n := number(body); {
			case !t.Failing || !failsOnce(n):
				tally.add(n)
			case tally.firstTry(n):
				return errPlanned
			}
			return nil
		})
		defer stop()
		err := tally.wait(ctx, t.Time)
		t.sample["steady/s"] = tally.steadyRate()
		return int(tally.arrived.Load()), time.Since(began), err
	})
	// Pub/Sub hides what is unacked, and the peers leave their last acks behind when they stop.
	if err != nil || t.Broker != onRabbit || !isFerry(t.Client) || tally.arrived.Load() < int64(backlog) {
		return err
	}
	left, err := t.stage().count(ctx, t.cell)
	if left > 0 {
		return fmt.Errorf("%d messages were handled and not acked", left)
	}
	return err
}

func (t *trial) consume(ctx context.Context, h handler) (_ context.Context, stop func()) {
	return background(ctx, func(ctx context.Context) error { return t.client.consume(ctx, h) })
}

// flow measures publishing and handling at once. It only counts, because the
// peers' memory brokers share the body with its publisher.
func (t *trial) flow(ctx context.Context) error {
	var arrived counter
	ctx, stop := t.consume(ctx, func([]byte) error { arrived.Add(1); return nil })
	defer stop()
	s := newSource(t.client, t.Publishers, t.Batch, t.Body)
	return t.phase("flow", func() (int, time.Duration, error) {
		began := time.Now()
		n, _, err := s.send(ctx, t.Count, t.Time)
		for ended := time.Now(); err == nil && arrived.Load() < int64(n); {
			if !sleep(ctx, time.Millisecond) || time.Since(ended) > stall {
				err = fmt.Errorf("only %d of %d messages arrived", arrived.Load(), n)
			}
		}
		t.sample["arrived"] = float64(arrived.Load())
		return n, time.Since(began), err
	})
}

// latency times one message after another from publish to handler, with a pause between.
func (t *trial) latency(ctx context.Context) error {
	const warmUp = 5
	handled := make(chan time.Time, 1)
	ctx, stop := t.consume(ctx, func([]byte) error { handled <- time.Now(); return nil })
	defer stop()
	var took []time.Duration
	body := randomBodies(1, t.Body)
	for began := time.Now(); len(took) <= warmUp || time.Since(began) < t.Time; sleep(ctx, t.Pause) {
		sent := time.Now()
		if err := t.client.publish(ctx, body); err != nil {
			return err
		}
		select {
		case at := <-handled:
			took = append(took, at.Sub(sent))
		case <-time.After(stall):
			return fmt.Errorf("message %d did not arrive", len(took))
		}
	}
	t.sample["arrived"] = float64(len(took))
	t.recordPercentiles(took[warmUp:])
	return nil
}

// paced publishes Count messages evenly over Time, whatever the answers, and times the healthy ones.
func (t *trial) paced(ctx context.Context) error {
	tally, sent, handled := newTally(t.Count), make([]time.Time, t.Count), make([]time.Time, t.Count)
	defer tally.record(t.sample)
	ctx, stop := t.consume(ctx, func(body []byte) error {
		n := number(body)
		if tally.firstTry(n) {
			if handled[n] = time.Now(); t.Failing && failsOnce(n) {
				return errPlanned
			}
		}
		tally.add(n)
		return nil
	})
	defer stop()
	var g errgroup.Group
	began := time.Now()
	for n, body := range randomBodies(t.Count, t.Body) {
		time.Sleep(time.Until(began.Add(t.Time * time.Duration(n) / time.Duration(t.Count))))
		setNumber(body, n)
		sent[n] = time.Now()
		g.Go(func() error { return t.client.publish(ctx, [][]byte{body}) })
	}
	if err := g.Wait(); err != nil {
		return err
	}
	if err := tally.wait(ctx, patience); err != nil {
		return err
	}
	var took []time.Duration
	for n := t.Count / 10; n < t.Count; n++ { // the first tenth is the warm-up
		if !failsOnce(n) {
			took = append(took, handled[n].Sub(sent[n]))
		}
	}
	t.recordPercentiles(took)
	return nil
}

func (t *trial) recordPercentiles(took []time.Duration) {
	slices.Sort(took)
	t.sample["p50 ms"], t.sample["p99 ms"] = micros(took[len(took)/2])/1000, micros(took[len(took)*99/100])/1000
}

// A shift is when one of several processes subscribes, starts to count, and stops at the latest.
type shift struct{ Start, Count, End time.Time }

// replicas shares a backlog between subscriber processes, which start Stagger apart.
func (t *trial) replicas(ctx context.Context) error {
	if err := t.fill(ctx); err != nil {
		return err
	}
	first := time.Now().Add(time.Duration(t.Processes) * 150 * time.Millisecond) // time to connect
	last := first.Add(time.Duration(t.Processes-1) * t.Stagger)
	samples := make([]sample, t.Processes)
	g, ctx := errgroup.WithContext(ctx)
	for i := range samples {
		c := *t.cell
		c.Work, c.Shift = "shift", &shift{first.Add(time.Duration(i) * t.Stagger), last, last.Add(t.Time)}
		g.Go(func() (err error) {
			samples[i], err = c.runIn(ctx, "")
			return err
		})
	}
	if err := g.Wait(); err != nil {
		return err
	}
	all, least, took := 0.0, float64(t.Count), 0.0
	for _, s := range samples {
		all, least, took = all+s["arrived"], min(least, s["arrived"]), max(took, s["seconds"])
	}
	if t.Handler == 0 && all < float64(t.Count) {
		return fmt.Errorf("only %.0f of %d messages arrived", all, t.Count)
	}
	t.sample["arrived"], t.sample["drain/s"], t.sample["least share %"] = all, all/took, 100*least/all
	return nil
}

func (t *trial) workShift(ctx context.Context) error {
	sleep(ctx, time.Until(t.Shift.Start))
	var arrived, latest atomic.Int64 // latest is the time since Shift.Count
	ctx, stop := t.consume(ctx, func([]byte) error {
		if since := time.Since(t.Shift.Count); since >= 0 {
			arrived.Add(1)
			latest.Store(int64(since))
		}
		time.Sleep(t.Handler)
		return nil
	})
	defer stop()
	quiet := t.Handler + 500*time.Millisecond
	for time.Now().Before(t.Shift.End) && time.Since(t.Shift.Count) < time.Duration(latest.Load())+quiet {
		if !sleep(ctx, 20*time.Millisecond) {
			return context.Cause(ctx)
		}
	}
	t.sample["arrived"], t.sample["seconds"] = float64(arrived.Load()), time.Duration(latest.Load()).Seconds()
	return nil
}

// each runs f on every body at once, for the libraries that have no pipelined batch.
func each(bodies [][]byte, f func([]byte) error) error {
	if len(bodies) == 1 {
		return f(bodies[0])
	}
	var g errgroup.Group
	for _, body := range bodies {
		g.Go(func() error { return f(body) })
	}
	return g.Wait()
}

// workers runs n copies of work until one fails or ctx ends, which is no failure.
func workers(ctx context.Context, n int, work func(ctx context.Context, i int) error) error {
	g, running := errgroup.WithContext(ctx)
	for i := range n {
		g.Go(func() error { return work(running, i) })
	}
	if err := g.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

func isWatermill(client string) bool { return strings.HasPrefix(client, "watermill") }
