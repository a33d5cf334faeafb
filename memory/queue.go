package memory

import (
	"cmp"
	"container/heap"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/ferry/ferry/messaging/driver"
)

// An entry is a record's place in one queue.
type entry struct {
	record
	seq        uint64
	deliveries int
}

// A queue is one lane of a subscription. Its mutex also guards its receivers, but for their hands.
type queue struct {
	mu        sync.Mutex
	ready     fifo
	page      strings.Builder
	returned  []entry // handed back; they go first, oldest first
	unsorted  bool
	parked    parking
	seq       uint64
	receivers []*receiver
	turn      int // the receiver to wake next

	exclusive bool // only the first receiver gets messages, which keeps them in order
	maxLength int
	dead      *queue // where the broker itself moves messages
}

// push stores a record, which waits until notBefore unless that is zero. q.mu is held.
func (q *queue) push(r *record, notBefore time.Time) {
	if !notBefore.IsZero() && time.Now().Before(notBefore) {
		q.seq++
		heap.Push(&q.parked, parked{*r, notBefore, q.seq})
		q.wakeAll() // each sets its timer afresh
		return
	}
	q.seq++
	q.ready.push(entry{record: *r, seq: q.seq})
	for q.maxLength > 0 && q.length() > q.maxLength {
		q.bury(q.pop().record, driver.ReasonOverflow, "the subscription was at its max_length")
	}
	q.wakeOne()
}

func (q *queue) store(r *record, notBefore time.Time) {
	q.mu.Lock()
	q.push(r, notBefore)
	q.mu.Unlock()
}

// storeSole stores a message that no other queue takes. Such messages leave in
// the order that they came, so the small ones can share a page.
func (q *queue) storeSole(d *draft) {
	if d.size() > pageBytes/16 {
		q.store(new(d.alone()), time.Time{})
		return
	}
	q.mu.Lock()
	if q.page.Cap()-q.page.Len() < d.size() {
		q.page.Reset()
		q.page.Grow(pageBytes)
	}
	q.push(new(d.finish(&q.page)), time.Time{})
	q.mu.Unlock()
}

func (q *queue) bury(r record, reason, cause string) {
	var m driver.Message
	r.read(&m)
	m.Death = &driver.Death{Reason: reason, Error: cause, At: time.Now()}
	q.dead.store(new(newRecord(&m)), time.Time{})
}

// unpark makes ready what is due, and returns the time until the next, or 0.
func (q *queue) unpark() time.Duration {
	for len(q.parked) > 0 {
		if wait := time.Until(q.parked[0].due); wait > 0 {
			return wait
		}
		q.push(new(heap.Pop(&q.parked).(parked).record), time.Time{})
	}
	return 0
}

func (q *queue) length() int { return len(q.returned) + q.ready.len }

// front returns the entry that pop would. The queue is not empty.
func (q *queue) front() *entry {
	if len(q.returned) == 0 {
		return q.ready.front()
	}
	if q.unsorted {
		slices.SortFunc(q.returned, func(a, b entry) int { return cmp.Compare(b.seq, a.seq) })
		q.unsorted = false
	}
	return &q.returned[len(q.returned)-1]
}

func (q *queue) pop() entry {
	front := q.front()
	e := *front
	*front = entry{}
	if len(q.returned) > 0 {
		q.returned = q.returned[:len(q.returned)-1]
	} else {
		q.ready.drop()
	}
	return e
}

func (q *queue) giveBack(e entry) { q.returned, q.unsorted = append(q.returned, e), true }

func (q *queue) purge() { q.ready, q.returned = fifo{}, nil }

// unacked lists every record that the queue still answers for, oldest first.
func (q *queue) unacked() []record {
	entries := slices.AppendSeq(slices.Clone(q.returned), q.ready.all)
	for _, p := range q.parked {
		entries = append(entries, entry{record: p.record, seq: p.seq})
	}
	for _, r := range q.receivers {
		entries = append(entries, r.hand.list()...)
	}
	slices.SortFunc(entries, func(a, b entry) int { return cmp.Compare(a.seq, b.seq) })
	records := make([]record, len(entries))
	for i := range entries {
		records[i] = entries[i].record
	}
	return records
}

// wakeOne wakes the next waiting receiver that has room, so that they take turns.
func (q *queue) wakeOne() {
	if q.length() == 0 {
		return
	}
	for range q.receivers {
		if q.turn++; q.turn >= len(q.receivers) {
			q.turn = 0
		}
		if r := q.receivers[q.turn]; r.waiting && r.room() > 0 {
			r.wake()
			return
		}
	}
}

func (q *queue) wakeAll() {
	for _, r := range q.receivers {
		r.wake()
	}
}

// A fifo is a chain of blocks, so a backlog grows without copying and gives its memory back as it drains.
type fifo struct {
	head, tail *block
	spare      *block
	start, end int // in head and in tail
	len        int
}

type block struct {
	entries [blockSize]entry
	next    *block
}

const blockSize = 63 // with next, it fills one of the allocator's size classes

func (f *fifo) front() *entry { return &f.head.entries[f.start] }

func (f *fifo) push(e entry) {
	if f.tail == nil || f.end == blockSize {
		fresh := f.spare
		if f.spare = nil; fresh == nil {
			fresh = new(block)
		}
		if f.tail == nil {
			f.head = fresh
		} else {
			f.tail.next = fresh
		}
		f.tail, f.end = fresh, 0
	}
	f.tail.entries[f.end] = e
	f.end++
	f.len++
}

func (f *fifo) drop() {
	f.start++
	f.len--
	switch {
	case f.len == 0:
		f.start, f.end = 0, 0
	case f.start == blockSize:
		f.spare, f.head, f.start = f.head, f.head.next, 0
		f.spare.next = nil
	}
}

func (f *fifo) all(yield func(entry) bool) {
	for b := f.head; b != nil; b = b.next {
		for _, e := range b.entries {
			if e.seq != 0 && !yield(e) {
				return
			}
		}
	}
}

// parking is a heap of the records that are not due yet.
type parking []parked

type parked struct {
	record
	due time.Time
	seq uint64
}

func (p parking) Len() int      { return len(p) }
func (p parking) Swap(i, j int) { p[i], p[j] = p[j], p[i] }
func (p *parking) Push(x any)   { *p = append(*p, x.(parked)) }

func (p parking) Less(i, j int) bool {
	return cmp.Or(p[i].due.Compare(p[j].due), cmp.Compare(p[i].seq, p[j].seq)) < 0
}

func (p *parking) Pop() any {
	n := len(*p) - 1
	last := (*p)[n]
	*p = slices.Delete(*p, n, n+1)
	return last
}
