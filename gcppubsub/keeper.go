package gcppubsub

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	pb "cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"github.com/googleapis/gax-go/v2"
	"github.com/googleapis/gax-go/v2/apierror"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/ferry/ferry/gcppubsub/internal/wire"
	"github.com/ferry/ferry/messaging/driver"
)

const (
	// leaseTime is also how long the messages of a dead process stay hidden.
	leaseTime = 20 * time.Second
	// renewMargin is the rest of a lease at which it is renewed. It leaves time for a second try.
	renewMargin = 8 * time.Second
	renewPace   = time.Second
	// keeperPace is the time between looks at the surplus, and between tries after a failure.
	keeperPace = 200 * time.Millisecond
	// ackLinger lets the acks of a busy receiver share a request.
	// Acks that hold nothing back wait for idleAckLinger, as in Google's client.
	ackLinger, idleAckLinger = 2 * time.Millisecond, 100 * time.Millisecond

	errandTimeout = 5 * time.Second
	// errandBytes keeps a request's ack ids under Pub/Sub's 512 KB.
	errandBytes = 400 << 10
	maxErrands  = 6
	// maxFailedIDs bounds the ack ids kept for another try. The messages of older ones come again.
	maxFailedIDs = 1 << 16
	// closeTries bounds Close while Pub/Sub is away; the leases then run out by themselves.
	closeTries = 4
)

// An errand is what is to be done with some ack ids of a source: acknowledge
// them, or set their deadline to so many seconds.
type errand struct {
	source  *source
	seconds int32
}

const acknowledge, release int32 = -1, 0

// order queues an errand for the keeper. The caller holds mu.
func (r *receiver) order(e errand, ackID string) {
	ids := r.pending[e]
	r.pending[e] = append(ids, ackID)
	if len(ids) == 0 {
		signal(r.work)
	}
	// Pub/Sub sends no more while a stream's window or an ordering key is unacked.
	if e.seconds != acknowledge || r.ordered || r.mode != driver.Stream || len(ids) >= r.window/4 {
		signal(r.urgent)
	}
}

// finish ends a lease. The caller holds mu.
func (r *receiver) finish(receipt driver.Receipt, seconds int32) {
	l, ok := r.leases[receipt]
	if !ok {
		return
	}
	if l.timer != nil {
		l.timer.Stop()
	}
	delete(r.leases, receipt)
	r.order(errand{l.source, seconds}, l.ackID)
}

// releaseAll hands every message back, the oldest first. The caller holds mu.
func (r *receiver) releaseAll() {
	for _, receipt := range slices.Sorted(maps.Keys(r.leases)) {
		r.finish(receipt, release)
	}
	r.ready = fifo{}
}

// keep runs the errands and renews the leases, until Close has had its last ones run.
func (r *receiver) keep() {
	defer close(r.kept)
	defer func() { // a stream may be waiting for room
		r.mu.Lock()
		defer r.mu.Unlock()
		r.stopFetchers()
	}()
	pace := time.NewTimer(keeperPace)
	defer pace.Stop()
	var renewed time.Time
	var failing bool
	for {
		select {
		case <-r.session.Done():
			return
		case <-r.closing:
			if r.session.Err() == nil { // select picks at random when both are ready
				r.keepErr = r.runLastErrands()
			}
			return
		case <-r.work:
			r.linger()
		case <-pace.C:
		}

		r.mu.Lock()
		now := time.Now()
		for _, s := range r.sources {
			r.watchSurplus(s, now)
		}
		r.mu.Unlock()
		err := r.runErrands()
		if now.Sub(renewed) >= renewPace {
			renewed = now
			err = errors.Join(err, r.renew())
		}
		if errors.Is(err, driver.ErrDenied) {
			r.end(err)
		} else if err != nil {
			if !failing && r.session.Err() == nil {
				r.conn.log.Warn("ferry: cannot settle messages or renew their leases; trying until it works", "subscription", r.queue.Subscription.Name, "error", err)
			}
			pause(r.session, keeperPace)
		}
		failing = err != nil

		r.mu.Lock()
		if len(r.leases)+len(r.pending) > 0 {
			pace.Reset(keeperPace)
		}
		r.mu.Unlock()
	}
}

// linger lets errands gather.
func (r *receiver) linger() {
	select {
	case <-r.urgent:
	case <-r.fetching.Done():
	case <-time.After(idleAckLinger):
		return
	}
	time.Sleep(ackLinger)
}

func (r *receiver) runLastErrands() error {
	if r.queue.Subscription.Ephemeral {
		return nil // the subscription is about to go
	}
	for try := 1; ; try++ {
		err := r.runErrands()
		if try == closeTries || !errors.Is(err, driver.ErrUnavailable) || gax.Sleep(r.session, keeperPace) != nil {
			return err
		}
	}
}

// runErrands sends the pending errands, and queues those again that may yet work.
func (r *receiver) runErrands() error {
	r.mu.Lock()
	errands := r.pending
	r.pending = make(map[errand][]string, len(errands))
	if r.stopped && r.fetchers > 0 {
		// A release now would only come back to this receiver.
		for e, ids := range errands {
			if e.seconds == release {
				r.pending[e] = ids
				delete(errands, e)
			}
		}
	}
	r.mu.Unlock()

	failed, err := r.send(errands)
	r.mu.Lock()
	defer r.mu.Unlock()
	for e, ids := range failed {
		r.pending[e] = append(ids[max(len(ids)-maxFailedIDs, 0):], r.pending[e]...)
	}
	return err
}

// renew extends the leases that are about to end.
func (r *receiver) renew() error {
	now, errands := time.Now(), map[errand][]string{}
	var receipts []driver.Receipt
	var lapsed bool
	r.mu.Lock()
	for receipt, l := range r.leases {
		if left := l.expires.Sub(now); left < renewMargin {
			e := errand{l.source, seconds(leaseTime)}
			errands[e], receipts = append(errands[e], l.ackID), append(receipts, receipt)
			lapsed = lapsed || left < 0
		}
	}
	r.mu.Unlock()
	if lapsed && r.ordered {
		r.lapse()
		return nil
	}
	if _, err := r.send(errands); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, receipt := range receipts {
		if l, ok := r.leases[receipt]; ok {
			l.expires = now.Add(leaseTime)
			r.leases[receipt] = l
		}
	}
	return nil
}

// send makes the requests for errands, and returns what failed.
func (r *receiver) send(errands map[errand][]string) (failed map[errand][]string, err error) {
	var mu sync.Mutex
	var group errgroup.Group
	group.SetLimit(maxErrands)
	for e, ids := range errands {
		for len(ids) > 0 {
			n := 0
			for size := 0; n < len(ids) && size < errandBytes; n++ {
				size += len(ids[n]) + 4
			}
			chunk := ids[:n]
			ids = ids[n:]
			group.Go(func() error {
				err := r.request(e, chunk)
				if err != nil {
					mu.Lock()
					defer mu.Unlock()
					if failed == nil {
						failed = map[errand][]string{}
					}
					failed[e] = append(failed[e], chunk...)
				}
				return err
			})
		}
	}
	err = group.Wait()
	return failed, err
}

func (r *receiver) request(e errand, ackIDs []string) (err error) {
	ctx, cancel := context.WithTimeout(r.session, errandTimeout)
	defer cancel()
	if e.seconds == acknowledge {
		err = r.link.client.Acknowledge(ctx, &pb.AcknowledgeRequest{Subscription: e.source.name, AckIds: ackIDs})
	} else {
		err = r.link.client.ModifyAckDeadline(ctx, &pb.ModifyAckDeadlineRequest{Subscription: e.source.name, AckIds: ackIDs, AckDeadlineSeconds: e.seconds})
	}
	switch status.Code(err) {
	case codes.NotFound:
		r.mu.Lock()
		defer r.mu.Unlock()
		r.failed(e.source, r.explain(r.session, e.source, err))
		return nil
	case codes.InvalidArgument, codes.FailedPrecondition:
		// An exactly-once subscription refuses single ack ids, and takes the others.
		if r.ordered && e.seconds == seconds(leaseTime) && refusesSome(err, "PERMANENT_") {
			r.lapse()
		}
		if refusesSome(err, "TRANSIENT_") {
			return driver.Errorf(driver.ErrUnavailable, "settling messages of %s: %w", r.conn.describe(e.source.name), status.Convert(err).Err())
		}
		return nil
	}
	return r.conn.fail(r.session, err, "settling messages of "+r.conn.describe(e.source.name))
}

// refusesSome reports whether err gives a reason of that kind for one of its ack ids.
func refusesSome(err error, kind string) bool {
	details, ok := apierror.FromError(err)
	return ok && slices.ContainsFunc(slices.Collect(maps.Values(details.Metadata())), func(reason string) bool {
		return strings.HasPrefix(reason, kind)
	})
}

// lapse ends an ordered session that has lost a lease, since another process may
// have the key by now. Without order, a late ack may still save a repeat.
func (r *receiver) lapse() {
	r.end(driver.Errorf(driver.ErrUnavailable, "%s: the leases ran out before they could be renewed", r.sources[0].doing))
}

// bury publishes a message to the dead letters as it came, with nothing added.
func (r *receiver) bury(receipt driver.Receipt, l lease) {
	c := r.conn
	var m pb.PubsubMessage
	err := proto.Unmarshal([]byte(l.fields), &m)
	if err == nil {
		m.Data, m.MessageId, m.PublishTime = l.body, "", nil
		topic, guard := c.inlet(driver.Queue{Subscription: r.queue.Subscription, Lane: driver.Dead})
		var request []byte
		if request, err = proto.Marshal(&pb.PublishRequest{Topic: topic, Messages: []*pb.PubsubMessage{&m}}); err == nil {
			err = newOutlet(c, topic, guard, wire.Copy).call(r.session, request)
		}
	}
	outcome := acknowledge
	if err != nil {
		c.log.Warn("ferry: a message could not be moved to the dead letters, and will be delivered again", "subscription", r.queue.Subscription.Name, "error", err)
		outcome = seconds(time.Minute)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.finish(receipt, outcome)
}
