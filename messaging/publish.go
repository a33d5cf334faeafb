package messaging

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/ferry/ferry/messaging/driver"
	"github.com/ferry/ferry/messaging/route"
)

// Publish stores messages on a topic, and returns nil once the broker has
// confirmed them all. While the broker is unavailable it keeps trying, until
// ctx ends. Any error is a [*PublishError]; a message that fails does not stop
// the others, except the later ones with its OrderingKey.
//
// Publish neither changes nor keeps msgs. Concurrent calls share requests to
// the broker, so there is no need to batch for speed.
func (b *Bus) Publish(ctx context.Context, topic string, msgs ...Message) error {
	t, err := find(b, "topic", b.topics, topic)
	if err != nil {
		return refuse(msgs, err)
	}
	return b.publish(ctx, &t.destination, msgs)
}

// Send is [Bus.Publish] to one subscription, whatever its rule, and to no other.
func (b *Bus) Send(ctx context.Context, subscription string, msgs ...Message) error {
	s, err := b.lasting(subscription)
	if err != nil {
		return refuse(msgs, err)
	}
	return b.publish(ctx, &s.destination, msgs)
}

// A destination is a topic, or a subscription that is sent to by name.
type destination struct {
	// admit completes a valid message or refuses it.
	admit func(m *driver.Message) error
	send  func(ctx context.Context, msgs []driver.Message) []error
	sends *operation
}

type topic struct {
	*driver.Topic
	destination
	// mustMatch is set when a message needs a subscription in the config.
	mustMatch bool
	takers    route.Index[*driver.Subscription]
}

func newTopic(b *Bus, config *driver.Topic) *topic {
	t := &topic{Topic: config, mustMatch: config.Retain == 0 && b.config.Topics[config.Name].Unrouted != UnroutedAllow}
	for _, s := range config.Subscriptions {
		t.takers.Add(s, s.Rule)
	}
	t.destination = destination{
		admit: t.checkRoute,
		send:  func(ctx context.Context, msgs []driver.Message) []error { return b.conn.Publish(ctx, config, msgs) },
		sends: b.telemetry.sendOperation(config.Name, ""),
	}
	return t
}

// checkRoute judges from the config whether m has somewhere to go, so that the answer is the same on every broker.
func (t *topic) checkRoute(m *driver.Message) error {
	if !m.NotBefore.IsZero() {
		for s := range t.takers.Candidates(m.Key) {
			if s.Ephemeral && s.Rule.Match(m.Key, m.Headers) {
				return driver.Errorf(ErrUnsupported,
					"Delay is set, but the ephemeral subscription %q matches and has no place to keep the message; remove the Delay or narrow that rule", s.Name)
			}
		}
	}
	if !t.mustMatch {
		return nil
	}
	for s := range t.takers.Candidates(m.Key) {
		if s.Rule.Match(m.Key, m.Headers) {
			return nil
		}
	}
	return driver.Errorf(ErrUnroutable,
		"no subscription of the topic %q matches the key %q and the headers; add one, or set unrouted: allow on the topic", t.Name, m.Key)
}

func refuse(msgs []Message, err error) error {
	results := make([]Result, max(len(msgs), 1)) // an empty call still needs a place for its cause
	for i := range results {
		results[i] = Result{Status: NotSent, Err: err}
		if i < len(msgs) {
			results[i].ID = msgs[i].ID
		}
	}
	return &PublishError{results}
}

var storedPool = sync.Pool{New: func() any { return new([]driver.Message) }}

func (b *Bus) publish(ctx context.Context, to *destination, msgs []Message) error {
	if len(msgs) == 0 {
		return nil
	}
	pooled := storedPool.Get().(*[]driver.Message)
	stored := slices.Grow((*pooled)[:0], len(msgs))[:len(msgs)]
	now := time.Now()
	for i := range msgs {
		msgs[i].store(&stored[i], now)
	}
	ctx, observed := b.telemetry.startSend(ctx, to.sends, stored, now)

	c := publishCall{msgs: stored}
	cancelled := ctx.Err()
	for i := range msgs {
		err := cancelled
		if err == nil {
			err = msgs[i].Validate()
		}
		if err == nil {
			err = to.admit(&stored[i])
		}
		if err != nil {
			c.fail(i, driver.NotSent(err))
		}
	}
	b.sendAll(ctx, to.send, &c)
	err := c.err()

	observed.end(ctx, err)
	clear(stored)
	*pooled = stored
	storedPool.Put(pooled)
	return err
}

// sendAll sends the call's messages until each is stored or has failed for good.
func (b *Bus) sendAll(ctx context.Context, send func(context.Context, []driver.Message) []error, c *publishCall) {
	if c.results == nil {
		errs := send(ctx, c.msgs)
		if errs == nil {
			b.publishing.worked()
			return
		}
		for i, err := range errs {
			c.note(i, err)
		}
	} else {
		c.sendWhere(ctx, send, func(r Result) bool { return r.Err == nil })
	}

	waiting, cancel := b.closed.bound(ctx)
	defer cancel()
	mayPass := func(r Result) bool { return errors.Is(r.Err, ErrUnavailable) }
	for pacer := newPacer(); ; {
		i := slices.IndexFunc(c.results, mayPass)
		if i < 0 {
			break
		}
		if b.draining.Err() == nil {
			b.publishing.failed(c.results[i].Err)
		}
		if !sleep(waiting, pacer.NextBackOff()) {
			for i, r := range c.results {
				if mayPass(r) {
					c.results[i].Err = interrupted(waiting, r.Err)
				}
			}
			break
		}
		c.sendWhere(ctx, send, mayPass)
	}
	switch {
	case c.err() == nil:
		b.publishing.worked()
	case c.missing:
		b.heal()
	}
}

// A publishCall tracks the messages of one Publish.
type publishCall struct {
	msgs    []driver.Message
	results []Result // nil until something fails
	missing bool     // the broker lacks a resource
}

func (c *publishCall) fail(i int, err error) {
	if c.results == nil {
		c.results = make([]Result, len(c.msgs))
		for i := range c.results {
			c.results[i] = Result{ID: c.msgs[i].ID, Status: Stored} // until it fails
		}
	}
	r := &c.results[i]
	r.Err = err
	if r.Status != Unknown && driver.IsNotSent(err) {
		r.Status = NotSent
	} else {
		r.Status = Unknown // also when only an earlier try may have arrived
	}
}

// note records the broker's answer for one message.
func (c *publishCall) note(i int, err error) {
	switch {
	case err != nil:
		c.missing = c.missing || errors.Is(err, ErrNotFound) || errors.Is(err, ErrUnroutable)
		c.fail(i, err)
	case c.results != nil:
		c.results[i].Status, c.results[i].Err = Stored, nil
	}
}

// sendWhere sends the messages whose result is due, unless that would overtake one that has failed for good.
func (c *publishCall) sendWhere(ctx context.Context, send func(context.Context, []driver.Message) []error, due func(Result) bool) {
	var (
		batch   []driver.Message
		indexes []int
	)
	blocked := map[string]error{}
	for i, r := range c.results {
		key := c.msgs[i].OrderingKey
		switch {
		case !due(r):
			if r.Err != nil && key != "" && blocked[key] == nil {
				blocked[key] = driver.Errorf(r.Err, "an earlier message with the same OrderingKey failed; send both again")
			}
		case blocked[key] != nil:
			c.fail(i, driver.NotSent(blocked[key]))
		default:
			batch, indexes = append(batch, c.msgs[i]), append(indexes, i)
		}
	}
	if len(batch) == 0 {
		return
	}
	errs := send(ctx, batch)
	for n, i := range indexes {
		if errs == nil {
			c.note(i, nil)
		} else {
			c.note(i, errs[n])
		}
	}
}

func (c *publishCall) err() error {
	if !slices.ContainsFunc(c.results, func(r Result) bool { return r.Err != nil }) {
		return nil
	}
	return &PublishError{c.results}
}
