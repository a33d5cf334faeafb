package rabbit

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/ferry/ferry/messaging/driver"
)

// An outlet is a channel in confirm mode.
type outlet struct {
	conn *conn
	ch   *amqp.Channel

	sending sync.Mutex
	encoder encoder
	lastTag uint64

	mu      sync.Mutex
	flights []*flight // the mandatory ones that a caller waits for

	ended chan struct{}
	cause *amqp.Error // set before ended is closed
}

// A flight is a run of one call's messages that were sent together.
type flight struct {
	outlet   *outlet
	exchange string
	first    int // the index in the call of tickets[0]
	place    int // in outlet.flights
	weight   int64
	tickets  []ticket
	single   [1]ticket
}

type ticket struct {
	id, key string
	// confirm is nil for a message that was not sent. The client's other way of
	// reporting confirms can turn a nack into an ack.
	confirm  *amqp.DeferredConfirmation
	returned bool
}

func openOutlet(c *conn, l *link) (*outlet, error) {
	ch, err := l.Channel()
	if err != nil {
		return nil, err
	}
	o := &outlet{conn: c, ch: ch, encoder: newEncoder(l.Config.FrameSize), ended: make(chan struct{})}
	closes := ch.NotifyClose(make(chan *amqp.Error, 1))
	if err := ch.Confirm(false); err != nil {
		return nil, err
	}
	// The client tells its listeners in turn, so the second holds it back from
	// reading a message's confirm until the first has recorded its return.
	returns, recorded := ch.NotifyReturn(make(chan amqp.Return)), ch.NotifyReturn(make(chan amqp.Return))
	listening := c.spawn(func() {
		for r := range returns {
			o.record(&r)
			<-recorded
		}
		o.cause = cmp.Or(<-closes, amqp.ErrClosed)
		close(o.ended)
	})
	if !listening {
		return nil, errClosed
	}
	return o, nil
}

func (o *outlet) alive() bool { return !o.ch.IsClosed() }

// record marks what a return could refer to, as it carries no sequence number.
func (o *outlet) record(r *amqp.Return) {
	id := r.MessageId
	if id == "" {
		id, _ = r.Headers[driver.HeaderID].(string)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, f := range o.flights {
		for i := range f.tickets {
			if t := &f.tickets[i]; t.id == id && t.key == r.RoutingKey && f.exchange == r.Exchange {
				t.returned = true
			}
		}
	}
}

// launch sends n of a call's messages. It does not wait for the network.
func (o *outlet) launch(c *call, first, n int, weight int64) *flight {
	f := &flight{outlet: o, exchange: c.to.exchange, first: first, weight: weight}
	if f.tickets = f.single[:]; n > 1 {
		f.tickets = make([]ticket, n)
	}
	if c.to.mandatory {
		for i := range f.tickets {
			m := &c.msgs[first+i]
			f.tickets[i].id, f.tickets[i].key = m.ID, c.to.key(m)
		}
		o.mu.Lock()
		f.place, o.flights = len(o.flights), append(o.flights, f)
		o.mu.Unlock()
	}
	o.sending.Lock()
	defer o.sending.Unlock()
	defer clear(o.encoder.table)
	var p amqp.Publishing
	for i := range f.tickets {
		m := &c.msgs[first+i]
		if err := c.halted[m.OrderingKey]; err != nil {
			c.fail(first+i, err)
			continue
		}
		if !o.encoder.encode(&p, m, &c.to) {
			c.refuse(first+i, fmt.Sprintf("its headers do not fit the %d bytes that the broker's frame_max leaves", o.encoder.room))
			continue
		}
		confirm, err := o.ch.PublishWithDeferredConfirm(c.to.exchange, c.to.key(m), c.to.mandatory, false, p)
		if err != nil {
			cause := o.conn.classify(err)
			// A write can fail after another channel's flush has taken this message along.
			if write, ok := errors.AsType[*amqp.Error](err); !ok || write.Code != amqp.FrameError {
				cause = driver.NotSent(cause)
			}
			c.fail(first+i, cause)
			continue
		}
		f.tickets[i].confirm, o.lastTag = confirm, confirm.DeliveryTag
	}
	return f
}

// refuse fails a message that is too large, and the rest of its ordering key.
func (c *call) refuse(i int, why string) {
	kind := driver.ErrInvalid
	if c.to.queue != "" {
		kind = driver.ErrTooLarge
	}
	c.fail(i, driver.NotSent(driver.Errorf(kind, "rabbitmq: the message is too large: %s", why)))
	if key := c.msgs[i].OrderingKey; key != "" {
		if c.halted == nil {
			c.halted = map[string]error{}
		}
		c.halted[key] = driver.NotSent(driver.Errorf(kind, "rabbitmq: an earlier message with the same ordering key is too large"))
	}
}

// wait reports whether the broker answered for every message before stop.
func (f *flight) wait(stop <-chan struct{}) bool {
	for i := len(f.tickets) - 1; i >= 0; i-- { // the last first, to wake only once
		if confirm := f.tickets[i].confirm; confirm != nil && !confirm.Acked() {
			select {
			case <-confirm.Done():
			case <-stop:
				return false
			}
		}
	}
	return true
}

// report files the outcome of each message, and gaveUp for those that have none yet.
func (o *outlet) report(c *call, f *flight, gaveUp error) {
	// Confirms are read before returns, which precede them.
	for i := range f.tickets {
		confirm := f.tickets[i].confirm
		if confirm == nil || confirm.Acked() {
			continue
		}
		select {
		case <-confirm.Done():
			if !confirm.Acked() {
				o.explain(c, f.first+i, confirm.DeliveryTag)
			}
		default:
			c.fail(f.first+i, gaveUp)
		}
	}
	if !c.to.mandatory {
		return
	}
	o.forget(f)
	for i := range f.tickets {
		if f.tickets[i].returned {
			c.fail(f.first+i, driver.NotSent(o.nowhere(&c.to)))
		}
	}
}

// forget takes a flight off the list, by moving the last to its place.
func (o *outlet) forget(f *flight) {
	o.mu.Lock()
	defer o.mu.Unlock()
	n := len(o.flights) - 1
	last := o.flights[n]
	o.flights[f.place], last.place = last, f.place
	o.flights[n], o.flights = nil, o.flights[:n]
}

func (o *outlet) nowhere(a *address) error {
	switch {
	case a.waits:
		return driver.Errorf(driver.ErrNotFound, "rabbitmq: a wait queue behind the exchange %q is missing; run ferry apply", a.exchange)
	case a.queue != "":
		return driver.Errorf(driver.ErrNotFound, "rabbitmq: there is no queue %q; run ferry apply", a.queue)
	case o.conn.unsettled():
		return unavailable("no queue bound to the exchange %q takes the message yet", a.exchange)
	default:
		return driver.Errorf(driver.ErrUnroutable, "rabbitmq: no queue bound to the exchange %q takes the message; run ferry apply", a.exchange)
	}
}

// explain files why a message was not confirmed. When the broker closed the
// channel over another message, this one only has to be sent again.
func (o *outlet) explain(c *call, i int, tag uint64) {
	if o.alive() {
		c.fail(i, unavailable("a queue that is full or down refused the message; others may have kept it"))
		return
	}
	<-o.ended
	m, reason := &c.msgs[i], o.cause.Reason
	if _, limit, found := strings.Cut(reason, "max size "); found {
		var most int
		if _, err := fmt.Sscan(limit, &most); err == nil && len(m.Body) > most {
			c.refuse(i, fmt.Sprintf("its body has %d bytes, and the broker's max_message_size is %d", len(m.Body), most))
			return
		}
	}
	err := o.conn.classify(o.cause)
	switch {
	case !o.cause.Server || !o.cause.Recover: // the whole connection ended
	case !mentions(reason, "exchange", cmp.Or(c.to.exchange, "amq.default")),
		strings.Contains(reason, "topic '") && !mentions(reason, "topic", c.to.key(m)):
		err = unavailable("the broker closed the channel over another message: %s", reason)
	default:
		// The broker drops all from the message that it refused on, so certainly the last.
		o.sending.Lock()
		if tag == o.lastTag {
			err = driver.NotSent(err)
		}
		o.sending.Unlock()
	}
	c.fail(i, err)
}
