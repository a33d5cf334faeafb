package rabbit

import (
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/ferry/ferry/messaging/driver"
	"github.com/ferry/ferry/rabbit/internal/bind"
)

const (
	// brokerHeaderBytes is kept free in the frame of properties for the x-death
	// records of the wait queues. A frame that outgrows the limit in the broker
	// would kill each connection that it is delivered on.
	brokerHeaderBytes = 24 << 10
	// maxFields is below the 8,192 fields of a table that the client can read.
	maxFields = 8000
	// fieldBytes is what a table adds to a name and a string.
	fieldBytes = 6
)

// An address is where a call sends its messages.
type address struct {
	exchange string
	// queue, if set, is the routing key, and the message's key goes in a header.
	queue string
	// waits sends each message through the ladder.
	waits                bool
	mandatory, transient bool
}

func (a *address) key(m *driver.Message) string {
	if a.queue != "" {
		return a.queue
	}
	return m.Key
}

// An encoder turns messages into publishings, which share its table.
type encoder struct {
	room  int // the bytes that properties may take
	table amqp.Table
	size  int
	// A batch has one publish time, which is formatted once.
	at     time.Time
	atText any
}

func newEncoder(frameBytes int) encoder {
	return encoder{room: frameBytes - min(brokerHeaderBytes, frameBytes/4), table: amqp.Table{}}
}

func (e *encoder) put(name, value string) {
	e.table[name] = value
	e.size += len(name) + len(value) + fieldBytes
	if len(name) > driver.MaxShortBytes {
		e.size += e.room
	}
}

// encode fills p, until the next call. It reports false if the headers cannot be sent.
func (e *encoder) encode(p *amqp.Publishing, m *driver.Message, to *address) bool {
	clear(e.table)
	*p = amqp.Publishing{Headers: e.table, Body: m.Body, Timestamp: m.PublishedAt, DeliveryMode: amqp.Persistent}
	if to.transient {
		p.DeliveryMode = amqp.Transient
	}
	e.size = 0
	native := driver.NativeKey | driver.NativePublishedAt
	// Only a client without Ferry can have made one of these too long for its property.
	if max(len(m.ID), len(m.ContentType), len(m.ContentEncoding), len(m.CorrelationID), len(m.AppID)) <= driver.MaxShortBytes {
		native |= driver.NativeID | driver.NativeProperties
		p.MessageId, p.CorrelationId, p.AppId = m.ID, m.CorrelationID, m.AppID
		p.ContentType, p.ContentEncoding = m.ContentType, m.ContentEncoding
		e.size = len(m.ID) + len(m.ContentType) + len(m.ContentEncoding) + len(m.CorrelationID) + len(m.AppID)
	}
	for name, value := range m.Headers {
		e.put(name, value)
	}
	m.EachField(native, e.put)
	if !m.PublishedAt.IsZero() { // the timestamp property holds only seconds
		if !m.PublishedAt.Equal(e.at) {
			e.at, e.atText = m.PublishedAt, m.PublishedAt.UTC().Format(time.RFC3339Nano)
		}
		e.table[driver.HeaderPublishedAt] = e.atText
	}
	if to.queue != "" {
		e.put(driver.HeaderKey, m.Key) // even when empty, or the queue's name would pass for it
	}
	if to.waits {
		markLevels(e.table, time.Until(m.NotBefore))
	}
	return e.size <= e.room && len(e.table) <= maxFields
}

// decode reads a delivery from a lane into out.
func decode(out *driver.Delivery, d *amqp.Delivery, lane driver.Lane) {
	m := &out.Message
	*m = driver.Message{
		ID: d.MessageId, Key: d.RoutingKey, Body: d.Body, PublishedAt: d.Timestamp,
		ContentType: d.ContentType, ContentEncoding: d.ContentEncoding, CorrelationID: d.CorrelationId, AppID: d.AppId,
	}
	var moved *driver.Death
	if lane == driver.Dead {
		moved = brokerDeath(m, d.Headers)
	}
	out.Bytes = m.Size()
	for name, value := range d.Headers {
		if name != "x-death" { // hidden anyway, and costly to put into text
			text := bind.Text(value)
			m.SetHeader(name, text)
			out.Bytes += len(name) + len(text)
		}
	}
	if m.Death == nil {
		m.Death = moved
	}
	out.Receipt, out.Redeliveries = driver.Receipt(d.DeliveryTag), redeliveries(d)
}

func redeliveries(d *amqp.Delivery) int {
	if !d.Redelivered {
		return 0 // any count is one that a client republished
	}
	if n, ok := d.Headers["x-delivery-count"].(int64); ok {
		return int(max(n, 0))
	}
	if _, ok := d.Headers["x-acquired-count"]; ok {
		return 0 // RabbitMQ 4.3, for a message that was only handed back
	}
	return driver.Uncounted
}

// brokerDeath reads the record of the broker's own move to the Dead lane, and
// restores the key that the move replaced.
func brokerDeath(m *driver.Message, headers amqp.Table) *driver.Death {
	records, _ := headers["x-death"].([]any)
	if len(records) == 0 {
		return nil
	}
	latest, _ := records[0].(amqp.Table)
	if keys, _ := latest["routing-keys"].([]any); len(keys) > 0 {
		m.Key = bind.Text(keys[0])
	}
	death := &driver.Death{Reason: driver.ReasonPermanent, Error: "moved by RabbitMQ as it was, without the handler's error"}
	death.At, _ = latest["time"].(time.Time)
	switch bind.Text(latest["reason"]) {
	case "maxlen":
		death.Reason, death.Error = driver.ReasonOverflow, ""
	case "expired":
		death.Reason, death.Error = driver.ReasonExpired, ""
	case "delivery_limit":
		death.Reason, death.Error = driver.ReasonCrashed, "reached the queue's delivery limit"
	}
	return death
}
