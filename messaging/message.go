package messaging

import (
	"context"
	"time"
	"unicode/utf8"

	"github.com/ferry/ferry/messaging/driver"
)

// A Message is what a service publishes. Every field is optional. Text is
// UTF-8, and a string field holds 255 bytes at most.
type Message struct {
	// ID is generated when empty. It stays the same through retries and redrives.
	ID string
	// Key is what the subscriptions' key patterns match: words between dots.
	Key string
	// OrderingKey groups the messages that an ordered subscription handles one at a time, in order.
	OrderingKey string
	// Headers holds at most 64 entries and 64 KiB, with values of 1024 bytes at most.
	Headers map[string]string
	// Body holds 9 MiB at most, and reaches the broker untouched.
	Body []byte

	// Delay keeps the message from handlers for this long, 7 days at most.
	Delay time.Duration
	// TTL makes it a dead letter if it is not handled within this time after the Delay.
	TTL time.Duration
	// HighPriority lets it pass the backlog of a subscription that has Priority set.
	HighPriority bool

	// These properties go in the broker's own fields where it has them.
	ContentType, ContentEncoding, CorrelationID, AppID string
}

// A Delivery is a message as a handler gets it. It is the handler's own to keep
// or change. Delay and TTL are zero, so publishing the Message again is safe.
type Delivery struct {
	Message
	// Topic and Subscription are names in the config.
	Topic, Subscription string
	// Attempt counts the handler calls for this message, from 1.
	Attempt int
	// PublishedAt is the time of Publish or, where a message does not say, of its first delivery.
	PublishedAt time.Time
	// ExpiresAt is when the message's or the subscription's TTL runs out. It is zero without one.
	ExpiresAt time.Time
}

// A Handler processes one message. Returning nil acks it; an error or a panic
// retries it. See [Permanent] and [RetryAfter]. ctx carries the publisher's trace
// and baggage, and ends at the subscription's timeout or the drain limit.
type Handler func(ctx context.Context, d *Delivery) error

// A Middleware wraps a [Handler].
type Middleware func(Handler) Handler

// A Publisher stores messages on a topic. [*Bus] is one.
type Publisher interface {
	Publish(ctx context.Context, topic string, msgs ...Message) error
}

// A Subscriber runs a handler on a subscription until ctx ends. [*Bus] is one.
type Subscriber interface {
	Subscribe(ctx context.Context, subscription string, h Handler) error
}

// Validate makes the checks of Publish that need no config. Its error matches [ErrInvalid].
func (m *Message) Validate() error {
	switch {
	case len(m.Body) > driver.MaxBodyBytes:
		return invalidf("Body has %d bytes, over the limit of %d; store it elsewhere and send a reference",
			len(m.Body), driver.MaxBodyBytes)
	case m.Delay < 0 || m.Delay > driver.MaxDelay:
		return invalidf("Delay is %s; keep it from 0 to %s", m.Delay, driver.MaxDelay)
	case m.TTL < 0:
		return invalidf("TTL is %s; make it positive, or 0 for none", m.TTL)
	case m.OrderingKey != "" && m.Delay > 0:
		return invalidf("Delay would let later messages of the OrderingKey overtake this one; set only one of them")
	case m.OrderingKey != "" && m.HighPriority:
		return invalidf("HighPriority would let this message overtake others of its OrderingKey; set only one of them")
	}
	for i, text := range [...]string{m.ID, m.Key, m.OrderingKey, m.ContentType, m.ContentEncoding, m.CorrelationID, m.AppID} {
		if text != "" && !fits(text, driver.MaxShortBytes) {
			return textError(shortFields[i], text, driver.MaxShortBytes)
		}
	}
	return validateHeaders(m.Headers)
}

var shortFields = [...]string{"ID", "Key", "OrderingKey", "ContentType", "ContentEncoding", "CorrelationID", "AppID"}

func validateHeaders(headers map[string]string) error {
	count, size := 0, 0
	for name, value := range headers {
		switch {
		case name == "":
			return invalidf("Headers has an empty name; name the header or remove it")
		case !fits(name, driver.MaxShortBytes):
			return textError("a name in Headers", name, driver.MaxShortBytes)
		case driver.Reserved(name):
			return invalidf("Headers[%q] is reserved for Ferry or a broker; choose another name", name)
		case !fits(value, driver.MaxHeaderValueBytes):
			return invalidf("Headers[%q]: %w", name, textError("the value", value, driver.MaxHeaderValueBytes))
		case !isTraceHeader(name): // those have room of their own, so that a delivery can be published again
			count++
			size += len(name) + len(value)
		}
	}
	switch {
	case count > driver.MaxHeaders:
		return invalidf("Headers has %d entries, over the limit of %d; move some to the body", count, driver.MaxHeaders)
	case size > driver.MaxHeadersBytes:
		return invalidf("Headers has %d bytes, over the limit of %d; move some to the body", size, driver.MaxHeadersBytes)
	}
	return nil
}

func fits(text string, limit int) bool { return len(text) <= limit && utf8.ValidString(text) }

func textError(what, text string, limit int) error {
	if len(text) > limit {
		return invalidf("%s has %d bytes, over the limit of %d; shorten it", what, len(text), limit)
	}
	return invalidf("%s is not valid UTF-8; encode it, for example as base64", what)
}

// store fills in dst, which is zero, with the stored form of a message that is published now.
func (m *Message) store(dst *driver.Message, now time.Time) {
	dst.ID, dst.Key, dst.OrderingKey, dst.Headers, dst.Body = m.ID, m.Key, m.OrderingKey, m.Headers, m.Body
	dst.ContentType, dst.ContentEncoding, dst.CorrelationID, dst.AppID = m.ContentType, m.ContentEncoding, m.CorrelationID, m.AppID
	dst.HighPriority, dst.PublishedAt = m.HighPriority, now
	if m.ID == "" {
		dst.ID = newID(now)
	}
	if m.Delay > 0 {
		dst.NotBefore = now.Add(m.Delay)
	}
	if m.TTL > 0 {
		dst.ExpiresAt = now.Add(m.Delay).Add(m.TTL)
	}
}

// deliver fills in dst, which is zero, with the form of m that a handler gets. They share headers and body.
func (s *subscription) deliver(dst *Delivery, m *driver.Message) {
	dst.ID, dst.Key, dst.OrderingKey, dst.Headers, dst.Body = m.ID, m.Key, m.OrderingKey, m.Headers, m.Body
	dst.ContentType, dst.ContentEncoding, dst.CorrelationID, dst.AppID = m.ContentType, m.ContentEncoding, m.CorrelationID, m.AppID
	dst.HighPriority, dst.PublishedAt, dst.ExpiresAt = m.HighPriority, m.PublishedAt, m.ExpiresAt
	dst.Topic, dst.Subscription, dst.Attempt = s.Topic.Name, s.Name, m.Attempts+1
}
