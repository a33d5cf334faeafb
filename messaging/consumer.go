package messaging

import (
	"context"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"
	"golang.org/x/sync/errgroup"

	"github.com/ferry/ferry/messaging/driver"
)

// maxHeldBytes bounds the messages that one Subscribe holds, give or take one fetch.
const maxHeldBytes = 64 << 20

// A consumer is one Subscribe. Its feeds (feed.go) fetch messages and make a job
// of each, the backlog (backlog.go) decides whose turn it is, and workers
// (worker.go) run the handler and carry out the message's fate (fate.go).
type consumer struct {
	s      *subscription
	runner runner // each worker has a copy
	batch  BatchOptions
	feeds  []*feed
	trials trials
	// taking ends when the drain begins, and handling at the drain limit.
	taking, handling context.Context

	busy sync.WaitGroup // workers and the goroutines that write copies

	mu      sync.Mutex
	work    sync.Cond // idle workers wait here
	room    sync.Cond // feeds wait here while too many bytes are held
	backlog backlog
	waiting map[*job]*time.Timer // jobs that wait in place for a retry
	window  window
	bytes   int
	stopped bool

	workers, idle, running int
	waking                 bool        // a worker has been called and has not looked yet
	alone                  bool        // the running job is on trial
	batchTimer             *time.Timer // calls a worker when a partial batch is due
}

// A job is a message in hand.
type job struct {
	driver.Delivery
	session *session
	arrived time.Time
	began   time.Time // when it first went to the handler
	wanted  bool      // the subscription's rule accepts it
	// suspect is the fingerprint of a message that may have killed a process, and otherwise empty.
	suspect string
	next    *job
}

var jobPool = sync.Pool{New: func() any { return new(job) }}

func newConsumer(r runner, batch BatchOptions) *consumer {
	s := r.s
	c := &consumer{
		s: s, runner: r, batch: batch, trials: trials{s: s},
		waiting: map[*job]*time.Timer{},
		window:  newWindow(s, s.concurrency*batch.Size),
	}
	c.work.L, c.room.L = &c.mu, &c.mu
	c.backlog.init(s.Ordered)
	for _, lane := range s.liveLanes() {
		c.feeds = append(c.feeds, newFeed(c, lane))
	}
	return c
}

func (c *consumer) run(ctx context.Context) error {
	// A span around the whole Subscribe is not the parent of every message.
	ctx = trace.ContextWithSpanContext(ctx, trace.SpanContext{})
	taking, handling, stop, release := c.s.bus.drainContexts(ctx)
	defer release()
	c.taking, c.handling = taking, handling

	c.s.log.Debug("ferry: subscriber started")
	var feeds errgroup.Group
	for _, f := range c.feeds {
		c.s.presence.set(f, errStarting)
	}
	for _, f := range c.feeds {
		feeds.Go(func() error {
			defer stop()
			defer c.s.presence.remove(f)
			return f.run()
		})
	}
	<-taking.Done()
	c.mu.Lock()
	c.stopped = true
	c.work.Broadcast()
	c.room.Broadcast()
	c.mu.Unlock()
	err := feeds.Wait()

	c.mu.Lock()
	c.handBack(func(*job) bool { return true })
	if c.batchTimer != nil {
		c.batchTimer.Stop()
	}
	c.mu.Unlock()
	c.busy.Wait()
	for _, f := range c.feeds {
		f.close()
	}
	c.trials.tidy(handling)
	c.s.log.Debug("ferry: subscriber stopped")
	return err
}

// accept takes over deliveries from a feed, and blocks it while too many bytes are held.
func (c *consumer) accept(from *session, deliveries []driver.Delivery) {
	var jobs jobList
	now := time.Now()
	for i := range deliveries {
		j := jobPool.Get().(*job)
		j.Delivery = deliveries[i]
		j.session, j.arrived = from, now
		if c.s.suspects(&j.Delivery) {
			j.suspect = fingerprint(&j.Message)
		}
		j.wanted = c.s.admitDelivery(&j.Delivery, now)
		if j.Bytes == 0 {
			j.Bytes = j.Size()
		}
		jobs.push(j)
	}
	clear(deliveries)

	c.mu.Lock()
	defer c.mu.Unlock()
	for j := jobs.pop(); j != nil; j = jobs.pop() {
		c.bytes += j.Bytes
		c.backlog.add(j)
	}
	c.callWorker()
	for c.bytes >= maxHeldBytes && !c.stopped && from.ctx.Err() == nil {
		c.room.Wait()
	}
}

// retire ends a job and lets the next one of its ordering key run. c.mu is held.
func (c *consumer) retire(j *job, f fate) {
	c.backlog.finish(j)
	c.settle(j, f)
}

// settle ends a job that the backlog no longer knows. c.mu is held.
func (c *consumer) settle(j *job, f fate) {
	if f == fateRelease {
		c.s.handedBack.Store(true)
	}
	// Only closing the receiver hands back an ordered message without losing its turn.
	if f != fateRelease || !c.s.Ordered {
		j.session.receiver.Settle(j.Receipt, f.outcome())
	}
	if c.bytes >= maxHeldBytes && c.bytes-j.Bytes < maxHeldBytes {
		c.room.Broadcast()
	}
	c.bytes -= j.Bytes
	*j = job{}
	jobPool.Put(j)
}

// handBack releases the chosen jobs among those that no worker has. c.mu is held.
func (c *consumer) handBack(chosen func(*job) bool) {
	removed := c.backlog.remove(chosen)
	for j := removed.pop(); j != nil; j = removed.pop() {
		c.settle(j, fateRelease)
	}
	for j, timer := range c.waiting {
		if chosen(j) {
			timer.Stop()
			delete(c.waiting, j)
			c.retire(j, fateRelease)
		}
	}
	c.callWorker()
}

// waitInPlace holds a job, with its ordering key but without a worker, until it is due. c.mu is held.
func (c *consumer) waitInPlace(j *job) {
	if c.stopped || c.void(j) {
		c.retire(j, fateRelease)
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(time.Until(j.NotBefore), func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.waiting[j] == timer {
			delete(c.waiting, j)
			c.backlog.resume(j)
			c.callWorker()
		}
	})
	c.waiting[j] = timer
}

// void reports whether the broker has taken the job's message back.
func (c *consumer) void(j *job) bool {
	// An ephemeral queue went with its session, so this is the only copy.
	return !c.s.Ephemeral && j.session.receiver.Context().Err() != nil
}

// forget drops what is left of a session that has ended.
func (c *consumer) forget() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.handBack(c.void)
	c.room.Broadcast()
}

// resize tells the receivers of a new window, and hands back what no longer fits it. c.mu is held.
func (c *consumer) resize(shrunk bool) {
	for _, f := range c.feeds {
		if f.session != nil {
			f.session.receiver.Resize(c.window.size)
		}
	}
	if shrunk && !c.s.inPlace {
		keep := c.window.size - c.running*c.batch.Size
		c.handBack(func(j *job) bool {
			if _, retrying := c.waiting[j]; retrying {
				return false
			}
			keep--
			return keep < 0
		})
	}
}
