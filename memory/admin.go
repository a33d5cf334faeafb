package memory

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/ferry/ferry/messaging/driver"
)

// onQueue calls visit on a lane, locked and with its due messages made ready. c.mu is held.
func (c *conn) onQueue(s *driver.Subscription, lane driver.Lane, visit func(*queue)) error {
	q, err := c.queue(driver.Queue{Subscription: s, Lane: lane})
	if err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.unpark()
	visit(q)
	return nil
}

// onLive is onQueue for the lanes that hold messages for handlers.
func (c *conn) onLive(s *driver.Subscription, visit func(*queue)) error {
	if err := c.onQueue(s, driver.Main, visit); err != nil || !s.Priority {
		return err
	}
	return c.onQueue(s, driver.High, visit)
}

func (c *conn) Stats(ctx context.Context, s *driver.Subscription) (stats driver.Stats, err error) {
	err = c.exclusively(ctx, func() error {
		var (
			backlog, consumers int
			oldest             time.Duration
		)
		err := c.onLive(s, func(q *queue) {
			backlog += q.length()
			consumers = max(consumers, len(q.receivers))
			if q.length() > 0 {
				oldest = max(oldest, time.Since(q.front().publishedAt))
			}
		})
		if err != nil {
			return err
		}
		stats = driver.Stats{Backlog: driver.Known(int64(backlog)), OldestAge: driver.Known(oldest), Consumers: driver.Known(int64(consumers))}
		return c.onQueue(s, driver.Dead, func(q *queue) {
			letters := q.length()
			for _, scan := range q.receivers {
				letters += scan.hand.count()
			}
			stats.DeadLetters = driver.Known(int64(letters))
		})
	})
	return stats, err
}

func (c *conn) Purge(ctx context.Context, of driver.Queue) error {
	return c.exclusively(ctx, func() error { return c.onQueue(of.Subscription, of.Lane, (*queue).purge) })
}

func (c *conn) Seek(ctx context.Context, s *driver.Subscription, to time.Time) error {
	if s.Topic.Retain == 0 {
		return driver.NotRetained(s)
	}
	return c.onBinding(ctx, s, func(b *binding) error {
		b.topic.trim()
		since := slices.DeleteFunc(slices.Clone(b.topic.retained), func(r record) bool { return r.publishedAt.Before(to) })
		return c.replay(s, b, since)
	})
}

func (c *conn) onBinding(ctx context.Context, s *driver.Subscription, call func(*binding) error) error {
	return c.exclusively(ctx, func() error {
		b := c.bindings[s.Resource]
		if b == nil {
			return notFound("subscription", s.Resource)
		}
		return call(b)
	})
}

// replay makes a subscription's backlog those of the records that are for it.
func (c *conn) replay(s *driver.Subscription, b *binding, records []record) error {
	if err := c.onLive(s, (*queue).purge); err != nil {
		return err
	}
	for i := range records {
		var m driver.Message
		records[i].readHead(&m)
		switch q := b.queueFor(&m); {
		case m.Subscription == s.Name && q == nil: // sent to it by name
			b.main.store(&records[i], time.Time{})
		case q != nil && (m.Subscription == "" || m.Subscription == s.Name):
			q.store(&records[i], time.Time{})
		}
	}
	return nil
}

// A snapshot holds what a subscription had not acked, and all that its topic got since.
type snapshot struct {
	resource string
	topic    *topic
	records  []record
}

func (c *conn) CreateSnapshot(ctx context.Context, name string, s *driver.Subscription) error {
	return c.onBinding(ctx, s, func(b *binding) error {
		taken := &snapshot{resource: c.topology.Qualify(name), topic: b.topic}
		if c.snapshots[taken.resource] != nil {
			return driver.Errorf(driver.ErrInvalid, "the snapshot %q exists; delete it or choose another name", name)
		}
		if err := c.onLive(s, func(q *queue) { taken.records = append(taken.records, q.unacked()...) }); err != nil {
			return err
		}
		c.snapshots[taken.resource] = taken
		b.topic.snapshots = append(b.topic.snapshots, taken)
		return nil
	})
}

func (c *conn) Snapshots(ctx context.Context) (list []driver.Snapshot, err error) {
	err = c.exclusively(ctx, func() error {
		for _, config := range c.topology.Topics {
			if t := c.topics[config.Resource]; t != nil {
				for _, s := range t.snapshots {
					list = append(list, driver.Snapshot{Name: strings.TrimPrefix(s.resource, c.topology.Qualify("")), Topic: config.Name})
				}
			}
		}
		return nil
	})
	slices.SortFunc(list, func(a, b driver.Snapshot) int { return strings.Compare(a.Name, b.Name) })
	return list, err
}

func (c *conn) snapshot(name string) (*snapshot, error) {
	if s := c.snapshots[c.topology.Qualify(name)]; s != nil {
		return s, nil
	}
	return nil, driver.Errorf(driver.ErrNotFound, "the snapshot %q does not exist", name)
}

func (c *conn) DeleteSnapshot(ctx context.Context, name string) error {
	return c.exclusively(ctx, func() error {
		s, err := c.snapshot(name)
		if err != nil {
			return err
		}
		delete(c.snapshots, s.resource)
		s.topic.snapshots = slices.DeleteFunc(s.topic.snapshots, func(other *snapshot) bool { return other == s })
		return nil
	})
}

func (c *conn) SeekSnapshot(ctx context.Context, s *driver.Subscription, name string) error {
	return c.onBinding(ctx, s, func(b *binding) error {
		from, err := c.snapshot(name)
		if err != nil {
			return err
		}
		if from.topic != b.topic {
			return driver.Errorf(driver.ErrInvalid, "the snapshot %q is of the topic %q; seek a subscription of that topic", name, from.topic.name)
		}
		return c.replay(s, b, from.records)
	})
}
