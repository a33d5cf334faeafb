package messaging

import (
	"context"
	"time"

	"github.com/ferry/ferry/messaging/driver"
)

// A worker is a goroutine that runs the handler, on one job or one batch at a time.
type worker struct {
	c *consumer
	runner
	jobs  []*job
	fates []fate            // one for each job
	due   []*driver.Message // those of the jobs that go to the handler
}

// callWorker gets a worker to look at the backlog. Each worker that finds work
// calls the next, so quick handlers wake few and slow ones wake all. c.mu is held.
func (c *consumer) callWorker() {
	switch {
	case c.waking || c.stopped || c.backlog.ready() == 0:
	case c.idle > 0:
		c.waking = true
		c.work.Signal()
	case c.workers < c.s.concurrency:
		c.waking = true
		c.workers++
		c.busy.Go((&worker{c: c, runner: c.runner}).loop)
	}
}

func (w *worker) loop() {
	c := w.c
	defer func() { // also runs when the handler ends the goroutine
		c.mu.Lock()
		defer c.mu.Unlock()
		w.finish()
		c.workers--
		c.callWorker()
	}()
	c.mu.Lock()
	c.waking = false
	for w.take() {
		c.mu.Unlock()
		w.process()
		c.mu.Lock()
		w.finish()
	}
	c.mu.Unlock()
}

// take waits for the worker's next jobs, and reports false once the consumer has stopped. c.mu is held.
func (w *worker) take() bool {
	c := w.c
	for !c.stopped && !c.mayStart() {
		c.idle++
		c.work.Wait()
		c.idle--
		c.waking = false
	}
	if c.stopped {
		return false
	}
	c.running++
	c.alone = c.backlog.peek().suspect != ""
	w.jobs = append(w.jobs, c.backlog.pop())
	for !c.alone && len(w.jobs) < c.batch.Size && c.backlog.ready() > 0 && c.backlog.peek().suspect == "" {
		w.jobs = append(w.jobs, c.backlog.pop())
	}
	c.callWorker()
	return true
}

// mayStart reports whether there is work that a worker may begin now. c.mu is held.
func (c *consumer) mayStart() bool {
	first := c.backlog.peek()
	switch {
	case first == nil || c.alone:
		return false
	case first.suspect != "":
		return c.running == 0
	case c.backlog.ready() >= c.batch.Size, c.backlog.blocked > 0, c.bytes >= maxHeldBytes:
		return true // the batch is full, or waiting would not fill it
	}
	wait := time.Until(first.arrived.Add(c.batch.Wait))
	if wait <= 0 {
		return true
	}
	if c.batchTimer == nil {
		c.batchTimer = time.AfterFunc(wait, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.callWorker()
		})
	}
	c.batchTimer.Reset(wait)
	return false
}

// process gives each of the worker's jobs a fate, by the handler where one is due.
func (w *worker) process() {
	c, now := w.c, time.Now()
	w.took = 0
	for _, j := range w.jobs {
		var f fate
		switch {
		case c.taking.Err() != nil || c.void(j):
			f = fateRelease
		case !j.wanted:
			c.s.bus.telemetry.filtered(c.handling, c.s.processes)
			f = fateAck
		default:
			f = triage(&j.Message, now)
		}
		if f == fateHandle && j.suspect != "" {
			var adjourn func()
			f, adjourn = c.trials.begin(c.taking, c.handling, j)
			defer adjourn()
			now = time.Now()
		}
		if f == fateHandle {
			if j.began.IsZero() {
				j.began = now
			}
			w.due = append(w.due, &j.Message)
		}
		w.fates = append(w.fates, f)
	}
	if len(w.due) > 0 {
		defer w.judge()
		w.run(c.handling, w.due, now)
	}
}

// judge turns the handler's result into fates.
func (w *worker) judge() {
	handled := 0
	for i, j := range w.jobs {
		if w.fates[i] == fateHandle {
			w.fates[i] = w.s.conclude(w.c.handling, &j.Message, w.errorOf(handled), j.began)
			handled++
		}
	}
}

// conclude is the fate of a message whose handler ran under ctx and returned err.
func (s *subscription) conclude(ctx context.Context, m *driver.Message, err error, began time.Time) fate {
	switch {
	case err == nil:
		return fateAck
	case ctx.Err() != nil: // cut short by shutdown, which costs no attempt
		return fateRelease
	}
	return s.judge(ctx, m, err, began)
}

// finish acts on the fates of the worker's jobs. c.mu is held.
func (w *worker) finish() {
	c := w.c
	if len(w.jobs) == 0 {
		return
	}
	bytes := 0
	for i, j := range w.jobs {
		bytes += j.Bytes
		if f := w.fates[i]; f == fateWait || f == fateDead {
			c.busy.Go(func() { c.carryOut(j, f) })
		} else {
			c.retire(j, f)
		}
	}
	c.running--
	if c.alone {
		c.alone = false
	} else if change := c.window.observe(len(w.jobs), bytes, w.took); change != 0 && !c.stopped {
		c.resize(change < 0)
	}
	w.jobs, w.fates, w.due = w.jobs[:0], w.fates[:0], w.due[:0]
}

// carryOut writes a job's copy, away from the workers, and then settles the original.
func (c *consumer) carryOut(j *job, f fate) {
	if c.void(j) {
		f = fateRelease
	}
	f = c.s.carryOut(j.session.ctx, &j.Message, f)
	c.mu.Lock()
	defer c.mu.Unlock()
	if f == fateWait {
		c.waitInPlace(j)
	} else {
		c.retire(j, f)
	}
	c.callWorker()
}
