package memory

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferry/ferry/messaging/driver"
	"github.com/ferry/ferry/messaging/route"
)

// A broker holds resources by their names. Traffic read-locks it, and changes to the topology write-lock it.
type broker struct {
	mu        sync.RWMutex
	topics    map[string]*topic
	bindings  map[string]*binding // the lasting ones
	queues    map[string]*queue
	snapshots map[string]*snapshot
}

func newBroker() *broker {
	return &broker{
		topics: map[string]*topic{}, bindings: map[string]*binding{},
		queues: map[string]*queue{}, snapshots: map[string]*snapshot{},
	}
}

type topic struct {
	name      string
	bindings  []*binding
	index     atomic.Pointer[route.Index[*binding]] // of bindings; nil after they change
	retain    time.Duration
	snapshots []*snapshot

	mu       sync.Mutex // guards retained and the snapshots' records during traffic
	retained []record
}

// A binding routes a topic's messages to a subscription's queues.
type binding struct {
	name  string
	topic *topic
	// rules has more than one while a rule is being changed, and any of them will do.
	rules      []*route.Rule
	main, high *queue
}

// queueFor returns the queue that takes m, or nil.
func (b *binding) queueFor(m *driver.Message) *queue {
	for _, rule := range b.rules {
		if !rule.Match(m.Key, m.Headers) {
			continue
		}
		if m.HighPriority && b.high != nil {
			return b.high
		}
		return b.main
	}
	return nil
}

// publish reports whether any queue took m.
func (t *topic) publish(m *driver.Message) (routed bool) {
	takers := make([]*queue, 0, 8)
	for b := range t.indexed().Candidates(m.Key) {
		if q := b.queueFor(m); q != nil {
			takers = append(takers, q)
		}
	}
	kept := t.retain > 0 || len(t.snapshots) > 0
	if len(takers) == 1 && !kept {
		takers[0].storeSole(newDraft(m))
		return true
	}
	r := newRecord(m)
	for _, q := range takers {
		q.store(&r, time.Time{})
	}
	if kept {
		t.keep(r)
	}
	return len(takers) > 0
}

func (t *topic) keep(r record) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range t.snapshots {
		s.records = append(s.records, r)
	}
	if t.retain > 0 {
		t.retained = append(t.retained, r)
		t.trim()
	}
}

func (t *topic) trim() {
	for len(t.retained) > 0 && time.Since(t.retained[0].publishedAt) > t.retain {
		t.retained[0] = record{}
		t.retained = t.retained[1:]
	}
}

func (t *topic) indexed() *route.Index[*binding] {
	index := t.index.Load()
	if index == nil {
		index = new(route.Index[*binding])
		for _, b := range t.bindings {
			index.Add(b, b.rules...)
		}
		t.index.Store(index)
	}
	return index
}

func (t *topic) bind(b *binding) {
	t.index.Store(nil)
	t.bindings = append(t.bindings, b)
}

func (b *binding) setRules(rules ...*route.Rule) {
	b.topic.index.Store(nil)
	b.rules = rules
}

func (t *topic) unbind(b *binding) {
	t.index.Store(nil)
	t.bindings = slices.DeleteFunc(t.bindings, func(other *binding) bool { return other == b })
}

func notFound(kind, name string) error {
	return driver.Errorf(driver.ErrNotFound, "the %s %q does not exist; apply the config, or open a bus with provision on", kind, name)
}

// queue finds a lane. b.mu is held.
func (b *broker) queue(of driver.Queue) (*queue, error) {
	name := of.Resource()
	if q := b.queues[name]; q != nil {
		return q, nil
	}
	return nil, notFound("queue", name)
}

// deleteQueue removes a queue with its messages and any binding, and ends its receivers. b.mu is write-locked.
func (b *broker) deleteQueue(name string) {
	q := b.queues[name]
	if q == nil {
		return
	}
	delete(b.queues, name)
	if bound := b.bindings[name]; bound != nil {
		bound.topic.unbind(bound)
		delete(b.bindings, name)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.receivers) > 0 {
		q.receivers[0].end(notFound("queue", name))
	}
}
