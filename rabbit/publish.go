package rabbit

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/ferry/ferry/messaging/driver"
)

const (
	// windowBytes bounds what is sent and not confirmed. A message counts as at
	// least leastBytes, which bounds their number too.
	windowBytes = 32 << 20
	leastBytes  = windowBytes / 8192
	// flightBytes is the share of the window that a call takes at a time.
	flightBytes = windowBytes / 32
	// maxOutlets bounds the channels that publish. As far as they go, exchanges
	// have their own, since a refusal closes a channel under all who use it.
	maxOutlets = 128
	// A channel is one process in the broker, and the first to run out of CPU.
	// It also works harder for each message the more it has unconfirmed. So calls
	// take turns of turnMessages on one channel for each turnMessages that are
	// under way, up to maxStripes, and so do the flights of one large call.
	turnMessages, maxStripes = 32, 32
)

// A publisher sends messages from its callers' own goroutines, without waiting
// for one confirm before the next message.
type publisher struct {
	conn           *conn
	window         *semaphore.Weighted
	slots          map[string]int // by exchange; the default exchange has the first
	current        lazy[*sender]
	probe          lazy[answer]
	running, turns atomic.Int64
}

// A sender is the link that publishes, and its channels.
type sender struct {
	*link
	outlets []lazy[*outlet]
}

func newPublisher(c *conn) *publisher {
	p := &publisher{conn: c, window: semaphore.NewWeighted(windowBytes), slots: map[string]int{c.ladder.entry(): 1}}
	for i, t := range c.topology.Topics {
		p.slots[exchangeOf(t).Name] = i + 2
	}
	return p
}

func (p *publisher) connect(ctx context.Context) (*sender, error) {
	if err := p.conn.interrupted(ctx); err != nil {
		return nil, err
	}
	s, ok := p.current.peek()
	if !ok {
		var err error
		if s, err = p.current.get(ctx, p.conn, p.dial); err != nil {
			return nil, err
		}
	}
	if reason := s.alarm.Load(); reason != nil {
		return nil, unavailable("the broker is blocking publishers: %s", *reason)
	}
	return s, nil
}

func (p *publisher) dial() (*sender, error) {
	l, err := p.conn.dial(p.conn.life, "publish")
	if err != nil {
		return nil, err
	}
	// Half of the channels are left for Ping, and for those that are still closing.
	return &sender{l, make([]lazy[*outlet], min(maxOutlets, max(1, l.Config.ChannelMax/2)))}, nil
}

func (p *publisher) outlet(ctx context.Context, exchange string, stripe int) (*outlet, error) {
	s, err := p.connect(ctx)
	if err != nil {
		return nil, err
	}
	slot := &s.outlets[(p.slots[exchange]+stripe*(len(p.slots)+1))%len(s.outlets)]
	if o, ok := slot.peek(); ok {
		return o, nil // spares the closure below
	}
	return slot.get(ctx, p.conn, func() (*outlet, error) { return openOutlet(p.conn, s.link) })
}

// An answer is a round trip, which proves nothing to a later Ping.
type answer struct{}

func (answer) alive() bool { return false }

func (c *conn) Ping(ctx context.Context) error {
	s, err := c.publisher.connect(ctx)
	if err != nil {
		return err
	}
	_, err = c.publisher.probe.get(ctx, c, func() (answer, error) {
		ch, err := s.Channel()
		if err != nil {
			return answer{}, err
		}
		return answer{}, ch.Close()
	})
	return err
}

func (c *conn) Publish(ctx context.Context, t *driver.Topic, msgs []driver.Message) []error {
	return c.publisher.send(ctx, address{exchange: exchangeOf(t).Name, mandatory: t.Mandatory, transient: t.Rabbit.Transient}, msgs)
}

func (c *conn) Enqueue(ctx context.Context, q driver.Queue, msgs []driver.Message) []error {
	direct := address{queue: queueName(q), mandatory: true}
	var waiting, due []int
	now := time.Now()
	for i := range msgs {
		if (q.Lane == driver.Main || q.Lane == driver.High) && msgs[i].NotBefore.After(now) {
			waiting = append(waiting, i)
		} else {
			due = append(due, i)
		}
	}
	if len(waiting) == 0 {
		return c.publisher.send(ctx, direct, msgs)
	}
	var errs outcomes
	sendSome := func(to address, indexes []int) {
		some := make([]driver.Message, len(indexes))
		for j, i := range indexes {
			some[j] = msgs[i]
		}
		for j, err := range c.publisher.send(ctx, to, some) {
			errs.set(len(msgs), indexes[j], err)
		}
	}
	sendSome(address{exchange: c.ladder.entry(), queue: direct.queue, waits: true, mandatory: true}, waiting)
	if len(due) > 0 {
		sendSome(direct, due)
	}
	return errs
}

// outcomes are the errors of a call, by message. They are nil until one fails.
type outcomes []error

func (o *outcomes) set(n, i int, err error) {
	if err == nil {
		return
	}
	if *o == nil {
		*o = make(outcomes, n)
	}
	(*o)[i] = err
}

// A call is one Publish or Enqueue.
type call struct {
	to   address
	msgs []driver.Message
	errs outcomes
	// halted holds the ordering keys of which a message could not be sent.
	halted map[string]error
}

func (c *call) fail(i int, err error) { c.errs.set(len(c.msgs), i, err) }

func (p *publisher) send(ctx context.Context, to address, msgs []driver.Message) []error {
	stripes := min((p.running.Add(int64(len(msgs)))-1)/turnMessages+1, maxStripes)
	defer p.running.Add(-int64(len(msgs)))
	// Ordering keys stay on one channel, also behind messages whose caller gave up.
	free := !hasOrderingKey(msgs)
	c := call{to: to, msgs: msgs}
	flights := make([]*flight, 0, 8)
	var (
		o    *outlet
		err  error
		next int
	)
	for next < len(msgs) {
		n, weight := nextFlight(msgs[next:])
		if o == nil || free {
			stripe := 0
			if free && p.running.Load() > int64(n) {
				stripe = int(p.turns.Add(int64(min(n, turnMessages))) / turnMessages % stripes)
			}
			if o, err = p.outlet(ctx, to.exchange, stripe); err != nil {
				break
			}
		}
		if flights, err = p.reserve(ctx, &c, flights, weight); err != nil {
			break
		}
		flights = append(flights, o.launch(&c, next, n, weight))
		next += n
	}
	for ; next < len(msgs); next++ {
		c.fail(next, driver.NotSent(err))
	}
	for _, f := range flights {
		p.land(ctx, &c, f)
	}
	c.failFollowers()
	return c.errs
}

// reserve takes a share of the window, and returns the flights that it did not
// have to land for that. A call never waits for others while it holds a share,
// so calls cannot deadlock.
func (p *publisher) reserve(ctx context.Context, c *call, flights []*flight, weight int64) ([]*flight, error) {
	for ; ctx.Err() == nil; flights = flights[1:] {
		if p.window.TryAcquire(weight) {
			return flights, nil
		}
		if len(flights) == 0 {
			return nil, p.window.Acquire(ctx, weight)
		}
		p.land(ctx, c, flights[0])
	}
	return flights, ctx.Err()
}

func hasOrderingKey(msgs []driver.Message) bool {
	for i := range msgs {
		if msgs[i].OrderingKey != "" {
			return true
		}
	}
	return false
}

// nextFlight returns how many of msgs to send together, and their share of the window.
func nextFlight(msgs []driver.Message) (n int, weight int64) {
	for n < len(msgs) && weight < flightBytes {
		weight += int64(max(msgs[n].Size(), leastBytes))
		n++
	}
	return n, min(weight, windowBytes)
}

// land waits for a flight's confirms and files them. When ctx ends first, the
// flight keeps its share of the window until the broker answers or the channel ends.
func (p *publisher) land(ctx context.Context, c *call, f *flight) {
	complete := f.wait(ctx.Done())
	f.outlet.report(c, f, ctx.Err())
	if complete || !p.conn.spawn(func() { f.wait(nil); p.window.Release(f.weight) }) {
		p.window.Release(f.weight)
	}
}

// failFollowers takes back the success of a message whose ordering key failed
// earlier in the call, so that both are sent again, in order.
func (c *call) failFollowers() {
	if c.errs == nil {
		return
	}
	failed := map[string]bool{}
	for i, err := range c.errs {
		key := c.msgs[i].OrderingKey
		switch {
		case key == "":
		case err != nil:
			failed[key] = failed[key] || errors.Is(err, driver.ErrUnavailable)
		case failed[key]:
			c.errs[i] = unavailable("an earlier message with the same ordering key was not confirmed")
		}
	}
}
