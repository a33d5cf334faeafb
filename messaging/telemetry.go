package messaging

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"slices"
	"strings"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/semconv/v1.45.0/messagingconv"
	"go.opentelemetry.io/otel/trace"

	"github.com/ferry/ferry/messaging/driver"
)

const instrumentation = "github.com/ferry/ferry/messaging"

// Attributes that the messaging conventions lack.
const (
	attemptKey = attribute.Key("ferry.attempt")
	reasonKey  = attribute.Key("ferry.dead_letter.reason")
)

// telemetry holds a bus's tracer and instruments. observe.go records with them.
type telemetry struct {
	system     string
	propagator propagation.TextMapPropagator
	w3c        bool // the propagator is the default, whose headers are known
	tracer     trace.Tracer
	tracers    trace.TracerProvider
	meters     metric.MeterProvider
	// Nothing is built for a provider that does not listen.
	traced, metered audience

	sent, consumed, retries, deadLetters, filteredOut, reconnects metric.Int64Counter
	sendDuration, processDuration, age                            metric.Float64Histogram
	inFlight                                                      metric.Int64UpDownCounter
}

func newTelemetry(o *options) (*telemetry, error) {
	tracers, meters := cmp.Or(o.tracers, otel.GetTracerProvider()), cmp.Or(o.meters, otel.GetMeterProvider())
	t := &telemetry{
		system: o.driver.System(), propagator: o.propagator, w3c: o.propagator == nil,
		tracer:  tracers.Tracer(instrumentation, trace.WithSchemaURL(semconv.SchemaURL)),
		tracers: tracers, meters: meters, traced: audienceOf(tracers), metered: audienceOf(meters),
	}
	if t.w3c {
		t.propagator = w3c
	}
	return t, t.makeInstruments(meters.Meter(instrumentation, metric.WithSchemaURL(semconv.SchemaURL)))
}

// An audience tells whether a provider records anything.
type audience uint8

const (
	nobody audience = iota
	somebody
	awaited // the global placeholder, until the program sets a provider
)

// audienceOf goes by the package of the provider's type, since OpenTelemetry's API has no such test.
func audienceOf[P any](provider P) audience {
	kind := reflect.TypeOf(provider)
	if kind.Kind() == reflect.Pointer {
		kind = kind.Elem()
	}
	switch pkg, ours := strings.CutPrefix(kind.PkgPath(), "go.opentelemetry.io/otel/"); {
	case ours && pkg == "internal/global":
		return awaited
	case ours && strings.HasSuffix(pkg, "/noop"):
		return nobody
	}
	return somebody
}

func (t *telemetry) tracing() bool {
	return t.traced == somebody || t.traced == awaited && otel.GetTracerProvider() != t.tracers
}

func (t *telemetry) metering() bool {
	return t.metered == somebody || t.metered == awaited && otel.GetMeterProvider() != t.meters
}

func (t *telemetry) makeInstruments(m metric.Meter) error {
	var errs []error
	counter := func(name, unit, description string) metric.Int64Counter {
		c, err := m.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(description))
		errs = append(errs, err)
		return c
	}
	t.retries = counter("ferry.retries", "{message}", "Failed attempts that are to be retried.")
	t.deadLetters = counter("ferry.dead_letters", "{message}", "Messages that a subscriber gave up on.")
	t.filteredOut = counter("ferry.filtered", "{message}", "Messages that the broker delivered but the rule refused.")
	t.reconnects = counter("ferry.reconnects", "{reconnect}", "Recoveries of a publisher or subscriber.")

	advised := metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
	sent, err1 := messagingconv.NewClientSentMessages(m)
	consumed, err2 := messagingconv.NewClientConsumedMessages(m)
	sendDuration, err3 := messagingconv.NewClientOperationDuration(m, advised)
	processDuration, err4 := messagingconv.NewProcessDuration(m, advised)
	age, err5 := m.Float64Histogram("ferry.message.age", metric.WithUnit("s"),
		metric.WithDescription("Time from when a message was due until its handler began."),
		metric.WithExplicitBucketBoundaries(0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 21600, 86400))
	inFlight, err6 := m.Int64UpDownCounter("ferry.in_flight", metric.WithUnit("{message}"),
		metric.WithDescription("Messages in running handlers."))
	t.sent, t.consumed, t.sendDuration, t.processDuration = sent.Inst(), consumed.Inst(), sendDuration.Inst(), processDuration.Inst()
	t.age, t.inFlight = age, inFlight
	return errors.Join(append(errs, err1, err2, err3, err4, err5, err6)...)
}

// An operation is one thing done at one topic or subscription, with its
// attributes built once. None of them holds a message's key or id.
type operation struct {
	topic, spanName string
	place           []attribute.KeyValue // broker, topic and subscription
	attributes      []attribute.KeyValue // place and operation
	add             []metric.AddOption
	record          []metric.RecordOption
}

func newOperation(topic string, place []attribute.KeyValue, name string, kind attribute.KeyValue) *operation {
	op := &operation{
		topic: topic, spanName: name + " " + topic, place: slices.Clip(place),
		attributes: slices.Clip(slices.Concat(place, []attribute.KeyValue{semconv.MessagingOperationName(name), kind})),
	}
	set := metric.WithAttributes(op.attributes...)
	op.add, op.record = []metric.AddOption{set}, []metric.RecordOption{set}
	return op
}

// as returns another operation at the same place.
func (op *operation) as(name string, kind attribute.KeyValue) *operation {
	return newOperation(op.topic, op.place, name, kind)
}

func (op *operation) with(extra attribute.KeyValue) metric.MeasurementOption {
	return metric.WithAttributes(append(op.attributes, extra)...)
}

func (t *telemetry) place(topic, subscription string) []attribute.KeyValue {
	place := []attribute.KeyValue{semconv.MessagingSystemNameKey.String(t.system), semconv.MessagingDestinationName(topic)}
	if subscription != "" {
		place = append(place, semconv.MessagingDestinationSubscriptionName(subscription))
	}
	return place
}

func (t *telemetry) sendOperation(topic, subscription string) *operation {
	return newOperation(topic, t.place(topic, subscription), "send", semconv.MessagingOperationTypeSend)
}

func (t *telemetry) processOperation(s *driver.Subscription) *operation {
	return newOperation(s.Topic.Name, t.place(s.Topic.Name, s.Name), "process", semconv.MessagingOperationTypeProcess)
}

var errorTypes = []struct {
	kind error
	name string
}{
	{ErrUnroutable, "unroutable"}, {ErrInvalid, "invalid"}, {ErrUnsupported, "unsupported"}, {ErrUnavailable, "unavailable"},
	{ErrDenied, "denied"}, {ErrNotFound, "not_found"}, {ErrClosed, "closed"},
	{context.DeadlineExceeded, "timeout"}, {context.Canceled, "canceled"},
}

// errorType names the kind of an error. Its text stays out of telemetry, since a handler's may quote a body.
func errorType(err error) attribute.KeyValue {
	if _, ok := errors.AsType[*permanentError](err); ok {
		return semconv.ErrorTypeKey.String(ReasonPermanent)
	}
	for _, t := range errorTypes {
		if errors.Is(err, t.kind) {
			return semconv.ErrorTypeKey.String(t.name)
		}
	}
	return semconv.ErrorType(err)
}
