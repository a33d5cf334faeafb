package rabbit

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/ferry/ferry/messaging/driver"
)

// A conn is a bus's links to one broker. Publishing has a link to itself,
// because in an alarm the broker stops reading any link that publishes, and acks
// must still pass.
type conn struct {
	to        *endpoint
	topology  *driver.Topology
	ladder    ladder
	log       *slog.Logger
	publisher *publisher
	node      atomic.Int32 // the index of the address that answered last
	// provisioned is when Provision last ended.
	provisioned atomic.Pointer[time.Time]

	life       context.Context
	end        context.CancelFunc
	goroutines sync.WaitGroup

	mu        sync.Mutex
	links     map[*link]struct{}
	consuming []*lazy[*link]
}

func newConn(to *endpoint, t *driver.Topology, log *slog.Logger) *conn {
	c := &conn{to: to, topology: t, ladder: ladderOf(t), log: log, links: map[*link]struct{}{}}
	c.life, c.end = context.WithCancel(context.Background())
	c.publisher = newPublisher(c)
	return c
}

func (c *conn) Close(ctx context.Context) error {
	c.mu.Lock()
	c.end()
	links := slices.Collect(maps.Keys(c.links))
	c.mu.Unlock()
	var closing sync.WaitGroup
	for _, l := range links {
		closing.Go(func() {
			defer context.AfterFunc(ctx, l.abort)()
			l.shut()
		})
	}
	closing.Wait()
	c.goroutines.Wait()
	return nil
}

// spawn runs f in a goroutine that Close waits for, unless Close has begun.
func (c *conn) spawn(f func()) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.Err() != nil {
		return false
	}
	c.goroutines.Go(f)
	return true
}

// adopt makes Close end the link, unless Close has begun.
func (c *conn) adopt(l *link) bool {
	alarms := l.NotifyBlocked(make(chan amqp.Blocking, 1))
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.Err() != nil {
		return false
	}
	c.links[l] = struct{}{}
	c.goroutines.Go(func() {
		c.watch(l, alarms)
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.links, l)
	})
	return true
}

// interrupted returns why a call must end now, or nil.
func (c *conn) interrupted(ctx context.Context) error {
	if c.life.Err() != nil {
		return errClosed
	}
	return ctx.Err()
}

// sharedChannel opens a channel on a link that consumers share, and dials one
// more when the others have none left. Only the end of the link interrupts it.
func (c *conn) sharedChannel() (*amqp.Channel, error) {
	for i := 0; ; i++ {
		c.mu.Lock()
		if i == len(c.consuming) {
			c.consuming = append(c.consuming, new(lazy[*link]))
		}
		slot := c.consuming[i]
		c.mu.Unlock()
		l, err := slot.get(c.life, c, func() (*link, error) { return c.dial(c.life, "consume") })
		if err != nil {
			return nil, err
		}
		if ch, err := l.Channel(); !errors.Is(err, amqp.ErrChannelMax) {
			return ch, err
		}
	}
}

// onSharedChannel runs short calls for a caller who may leave before they end.
func (c *conn) onSharedChannel(ctx context.Context, calls func(*amqp.Channel) error) error {
	return c.await(ctx, func() error {
		ch, err := c.sharedChannel()
		if err != nil {
			return err
		}
		defer func() { _ = ch.Close() }()
		return calls(ch)
	})
}

// await runs f, which takes no context, and waits for it as long as ctx lasts.
func (c *conn) await(ctx context.Context, f func() error) error {
	if err := c.interrupted(ctx); err != nil {
		return err
	}
	done := make(chan error, 1)
	if !c.spawn(func() { done <- f() }) {
		return errClosed
	}
	select {
	case err := <-done:
		return c.classify(err)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// A lazy holds something that is opened when first needed, and again once it
// has died. Callers share one attempt, which outlasts those who give up.
type lazy[T interface{ alive() bool }] struct {
	current atomic.Pointer[attempt[T]]
}

type attempt[T interface{ alive() bool }] struct {
	done  chan struct{}
	ended atomic.Bool // cheaper to test than done
	value T
	err   error
}

func (a *attempt[T]) end(value T, err error) {
	a.value, a.err = value, err
	a.ended.Store(true)
	close(a.done)
}

// usable reports whether the attempt, which may be nil, has opened something that still lives.
func (a *attempt[T]) usable() bool {
	return a != nil && a.ended.Load() && a.err == nil && a.value.alive()
}

// peek returns the value if it is open.
func (z *lazy[T]) peek() (value T, ok bool) {
	if a := z.current.Load(); a.usable() {
		return a.value, true
	}
	return value, false
}

func (z *lazy[T]) get(ctx context.Context, c *conn, open func() (T, error)) (T, error) {
	var none T
	a := z.current.Load()
	if a == nil || a.ended.Load() {
		if a.usable() {
			return a.value, nil
		}
		next := &attempt[T]{done: make(chan struct{})}
		if z.current.CompareAndSwap(a, next) && !c.spawn(func() { next.end(open()) }) {
			next.end(none, errClosed)
		}
		a = z.current.Load()
	}
	select {
	case <-a.done:
		return a.value, c.classify(a.err)
	case <-ctx.Done():
		return none, c.interrupted(ctx)
	}
}
