package driver

import (
	"context"
	"log/slog"
	"time"
)

// A Driver opens connections to one kind of broker. Its methods are safe for
// concurrent use and never change the Topology.
type Driver interface {
	// System names the broker in telemetry, as OpenTelemetry's messaging.system does.
	System() string

	// Check reports, without connecting, what the broker cannot do or what is
	// wrong in the adapter's own settings, as a [*FieldError] or several joined.
	Check(t *Topology) error

	// Explain tells, without connecting, what a subscription's rule becomes.
	Explain(s *Subscription) Pushdown

	// Open connects to the broker at url, for a topology that passed Check. It
	// makes no administrative call. ctx bounds only Open itself. The URL may
	// hold a password, which no error or log line may repeat.
	Open(ctx context.Context, url string, t *Topology, log *slog.Logger) (Conn, error)
}

// Pushdown is the part of a rule that a broker applies itself.
type Pushdown struct {
	// Broker names the broker for people.
	Broker string `json:"broker"`
	// Rules are the bindings or the filter, a line each.
	Rules []string `json:"rules"`
	// Remainder is what the subscriber checks itself. It is empty when Rules are exact.
	Remainder string `json:"remainder,omitempty"`
}

// A Conn is one bus's link to a broker. It outlives network connections: after
// a failure, the next call dials again. Every method is safe for concurrent
// use, and returns soon after its context ends, whatever the broker does.
type Conn interface {
	// Publish stores msgs on a topic and blocks until the broker has confirmed
	// each. It returns nil when all are stored, and otherwise one entry for
	// each message, nil where that one is stored. An error means "outcome
	// unknown" unless it is marked with [NotSent].
	//
	// msgs is not empty and is within the limits. The adapter neither changes
	// it nor reads it, its headers or its bodies after returning. It bounds
	// what is in flight, in count and in bytes, by blocking. Messages with the
	// same OrderingKey are stored in order, and none is reported stored after one
	// that failed, so that the core sends both again. A message that the broker
	// refuses never fails another call for good.
	// NotBefore is only carried: subscribers park what arrives early.
	Publish(ctx context.Context, t *Topic, msgs []Message) []error

	// Enqueue is Publish to one queue, past all routing, keeping the Key. It
	// fails with ErrNotFound rather than confirm a message that has nowhere to
	// go. Its messages may come from clients without Ferry and so break the
	// limits: it refuses what the broker would refuse with ErrTooLarge.
	//
	// In the Main and High lanes, a message with a NotBefore in the future
	// waits in the broker, holding up no other. It may come back early after a
	// good part of the wait, and the core then enqueues it again.
	Enqueue(ctx context.Context, q Queue, msgs []Message) []error

	// Receive starts taking messages from a queue; ctx bounds only the start.
	// For an ephemeral subscription it makes a private queue, which gets every
	// matching message published after Receive returns and goes at Close. On an
	// ordered subscription, two receivers never hold messages of one
	// OrderingKey at once, and each key arrives in order.
	Receive(ctx context.Context, q Queue, opts ReceiveOptions) (Receiver, error)

	// Ping reports whether a message could be published now. It makes no
	// administrative call.
	Ping(ctx context.Context) error

	Admin

	// Close ends every call, receiver and goroutine of the Conn, by force once
	// ctx ends. Later calls fail with ErrClosed.
	Close(ctx context.Context) error
}

// A Queue is one of the places where a subscription's messages wait.
type Queue struct {
	Subscription *Subscription
	Lane         Lane
}

// A Lane tells a subscription's queues apart. [Subscription.Lanes] lists them.
type Lane int

const (
	// Main holds what the topic routes to the subscription, and its retries.
	Main Lane = iota
	// High takes the high-priority messages in place of Main.
	High
	// Suspect holds the small notes that the core writes before and after it
	// runs a message that may have killed a process. It is mostly empty, and is
	// only enqueued to and scanned.
	Suspect
	// Dead holds dead letters. Nothing in the broker may expire or drop them.
	Dead
)

// String returns the lane's name in lower case.
func (l Lane) String() string { return [...]string{"main", "high", "suspect", "dead"}[l] }

// ReceiveMode is the way in which the core is going to use a [Receiver].
type ReceiveMode int

const (
	// Stream keeps receiving until Stop.
	Stream ReceiveMode = iota
	// Once takes at most Window messages in a single call of Next, which
	// returns what the broker has ready as soon as there is any.
	Once
	// Scan walks through a whole queue. Each message comes once, and stops
	// counting against the window when Next returns it; the adapter keeps no
	// body after that. Next returns io.EOF at the end. However often a queue is
	// scanned, what was not acked stays in it.
	Scan
)

// ReceiveOptions configures a [Receiver].
type ReceiveOptions struct {
	Mode ReceiveMode
	// Window is the number of unsettled messages that the core wants at hand,
	// from 1 to [MaxWindow]. The adapter takes no more from the broker, which
	// leaves the rest to other processes.
	Window int
}

// A Receiver is one session of deliveries from one queue. It holds each
// delivery, renewing any lease, until it is settled or the session ends.
// Whatever the window, it buffers about [MaxBufferBytes] at most of messages
// that Next has not returned.
type Receiver interface {
	// Next blocks until it can fill at least one element of buf, and returns
	// how many it filled. The headers and bodies are the caller's. One
	// goroutine calls it at a time. After an error that leaves Context live,
	// such as a reset stream, the core backs off and calls Next again.
	Next(ctx context.Context, buf []Delivery) (int, error)

	// Settle queues the outcome of a delivery and returns without blocking. It
	// is called at most once for a receipt, from any goroutine, and does
	// nothing once Context has ended.
	Settle(r Receipt, o Outcome)

	// Resize changes the window without blocking. It is called seldom, from any
	// goroutine, and never for an ordered subscription.
	Resize(window int)

	// Stop asks the broker for no more, without blocking. Next is not called
	// again, and deliveries already returned can still be settled. On an ordered
	// subscription it must not let another receiver overtake them.
	Stop()

	// Context ends, with the cause, when the session does and its receipts are
	// void: the broker is going to deliver those messages again.
	Context() context.Context

	// Close sends the queued outcomes, waits until the broker has them, and
	// hands back every other message, keeping the order of each OrderingKey.
	Close(ctx context.Context) error
}

// A Delivery is a message that a [Receiver] holds.
type Delivery struct {
	Message
	Receipt Receipt
	// Redeliveries counts the earlier deliveries of this stored message that
	// were not acked. It is [Uncounted] when there were some but the broker
	// keeps no count, and 0 when it cannot tell at all.
	Redeliveries int
	// Routed is set when an exact rule in the broker chose this message, so the
	// core need not and will not apply the subscription's rule.
	Routed bool
	// Bytes is about what the message takes, or 0 to leave it to [Message.Size], which is slower.
	Bytes int
}

// Uncounted is a Redeliveries of "at least one".
const Uncounted = -1

// A Receipt identifies a delivery to the [Receiver] that made it.
type Receipt uint64

// An Outcome is what becomes of a delivery.
type Outcome int

const (
	// Ack removes the message.
	Ack Outcome = iota
	// Release hands it back to be delivered again.
	Release
	// Bury has the broker move it to the Dead lane as it is: the last resort
	// for a message too large to copy. Where the adapter cannot be sure that the
	// broker would keep the message, it must not remove it.
	Bury
)

// An Inlet lets an adapter feed in messages that its broker pushes.
type Inlet struct {
	Conn         Conn
	Subscription *Subscription
	// Deliver handles one message under the subscription's rules. After nil the
	// message may be acked; after an error the broker must deliver it again.
	Deliver func(ctx context.Context, d Delivery) error
}

// Admin is the part of a [Conn] that looks at and changes resources.
type Admin interface {
	// Provision creates what the topology lacks, in few calls, and deletes
	// nothing. It fails with ErrMismatch where something exists that cannot
	// serve: another topic's subscription, a clashing argument, or a rule that
	// could miss wanted messages and cannot be widened.
	Provision(ctx context.Context) error
	// Plan lists what Apply would do with prune set, and changes nothing.
	Plan(ctx context.Context) (Plan, error)
	// Apply brings the broker to the topology and returns what it did. It loses
	// no message when interrupted, and a second run finishes the job. It makes
	// Destructive changes only when prune is set.
	Apply(ctx context.Context, prune bool) (Plan, error)
	// Destroy deletes the topology's resources with their messages, and what
	// the adapter keeps for its namespace unless that is empty.
	Destroy(ctx context.Context) error
	// Stats reads a subscription's figures and consumes nothing.
	Stats(ctx context.Context, s *Subscription) (Stats, error)
	// Purge drops the messages that wait in a queue.
	Purge(ctx context.Context, q Queue) error
	// Seek makes the subscription's backlog the retained messages that match
	// its rule and were published at or after t. It may repeat but never skips
	// one. Where nothing is retained it returns [NotRetained].
	Seek(ctx context.Context, s *Subscription, t time.Time) error
}

// Snapshotter is implemented by a [Conn] whose broker can record what a
// subscription has not acked. Names are as the user gave them, without the namespace.
type Snapshotter interface {
	CreateSnapshot(ctx context.Context, name string, s *Subscription) error
	Snapshots(ctx context.Context) ([]Snapshot, error)
	DeleteSnapshot(ctx context.Context, name string) error
	SeekSnapshot(ctx context.Context, s *Subscription, name string) error
}
