package messaging

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/ferry/ferry/messaging/driver"
)

// An observation is a send or a handler call under way. It is nil when no provider listens.
type observation struct {
	t        *telemetry
	op       *operation
	span     trace.Span // nil unless tracing
	metered  bool
	sending  bool
	began    time.Time
	messages int64
}

func (t *telemetry) observe(op *operation, messages int, now time.Time) *observation {
	metered := t.metering()
	if !metered && !t.tracing() {
		return nil
	}
	return &observation{t: t, op: op, metered: metered, began: now, messages: int64(messages)}
}

// startSend begins the send span, and has the messages carry it.
func (t *telemetry) startSend(ctx context.Context, op *operation, msgs []driver.Message, now time.Time) (context.Context, *observation) {
	o := t.observe(op, len(msgs), now)
	if o == nil || !t.tracing() {
		t.inject(ctx, msgs, false)
	} else {
		forwarding := !inTrace(ctx)
		opts := make([]trace.SpanStartOption, 0, 4)
		opts = append(opts, trace.WithSpanKind(trace.SpanKindProducer))
		if len(msgs) == 1 {
			opts = append(opts, trace.WithAttributes(describe(op.attributes, &msgs[0])...))
		} else {
			opts = append(opts, op.ofBatch(len(msgs)))
		}
		for i := 0; forwarding && i < len(msgs); i++ {
			if origin := t.origin(&msgs[i]); origin.IsValid() {
				opts = append(opts, trace.WithLinks(trace.Link{SpanContext: origin}))
			}
		}
		ctx, o.span = t.tracer.Start(ctx, op.spanName, opts...)
		t.inject(ctx, msgs, forwarding)
	}
	if o != nil {
		o.sending = true
	}
	return ctx, o
}

// startProcess gives a handler its context: a child of the span in ctx or, for a batch, linked to each publisher's.
func (t *telemetry) startProcess(ctx context.Context, op *operation, msgs []*driver.Message, batch bool, now time.Time) (context.Context, *observation) {
	o := t.observe(op, len(msgs), now)
	if o == nil {
		return ctx, nil
	}
	if t.tracing() {
		ctx, o.span = t.tracer.Start(ctx, op.spanName, t.consumerSpan(op, trace.SpanKindConsumer, msgs, batch)...)
	}
	if o.metered {
		t.count(ctx, op, msgs, now)
		t.inFlight.Add(ctx, o.messages, op.add...)
	}
	return ctx, o
}

func (t *telemetry) consumerSpan(op *operation, kind trace.SpanKind, msgs []*driver.Message, batch bool) []trace.SpanStartOption {
	if !batch {
		return []trace.SpanStartOption{trace.WithSpanKind(kind), trace.WithAttributes(append(describe(op.attributes, msgs[0]), attemptKey.Int(msgs[0].Attempts+1))...)}
	}
	var links []trace.Link
	for _, m := range msgs {
		if origin := t.origin(m); origin.IsValid() {
			links = append(links, trace.Link{SpanContext: origin, Attributes: describe(nil, m)})
		}
	}
	return []trace.SpanStartOption{trace.WithSpanKind(kind), op.ofBatch(len(msgs)), trace.WithLinks(links...)}
}

func (op *operation) ofBatch(messages int) trace.SpanStartOption {
	return trace.WithAttributes(append(op.attributes, semconv.MessagingBatchMessageCount(messages))...)
}

// describe returns base with m's attributes added, in one list, since the SDK copies each that it is given.
func describe(base []attribute.KeyValue, m *driver.Message) []attribute.KeyValue {
	attrs := append(make([]attribute.KeyValue, 0, len(base)+4), base...)
	attrs = append(attrs, semconv.MessagingMessageID(m.ID), semconv.MessagingMessageBodySize(len(m.Body)))
	if m.CorrelationID != "" {
		attrs = append(attrs, semconv.MessagingMessageConversationID(m.CorrelationID))
	}
	return attrs
}

// count records messages as they reach the application.
func (t *telemetry) count(ctx context.Context, op *operation, msgs []*driver.Message, now time.Time) {
	t.consumed.Add(ctx, int64(len(msgs)), op.add...)
	for _, m := range msgs {
		t.age.Record(ctx, max(now.Sub(dueAt(m)), 0).Seconds(), op.record...)
	}
}

func (o *observation) end(ctx context.Context, err error) {
	if o == nil {
		return
	}
	t, record := o.t, o.op.record
	if err != nil {
		kind := errorType(err)
		record = []metric.RecordOption{o.op.with(kind)}
		if o.span != nil {
			o.span.SetAttributes(kind)
			o.span.SetStatus(codes.Error, kind.Value.AsString())
		}
	}
	if o.span != nil {
		o.span.End()
	}
	switch {
	case !o.metered:
	case o.sending:
		t.sendDuration.Record(ctx, time.Since(o.began).Seconds(), record...)
		o.countSent(ctx, err)
	default:
		t.processDuration.Record(ctx, time.Since(o.began).Seconds(), record...)
		t.inFlight.Add(ctx, -o.messages, o.op.add...)
	}
}

func (o *observation) countSent(ctx context.Context, err error) {
	stored := o.messages
	if failure, ok := errors.AsType[*PublishError](err); ok {
		for _, cause := range failure.Unwrap() {
			o.t.sent.Add(ctx, 1, o.op.with(errorType(cause)))
			stored--
		}
	}
	if stored > 0 {
		o.t.sent.Add(ctx, stored, o.op.add...)
	}
}

// received records the messages that a Pull returns.
func (t *telemetry) received(ctx context.Context, at *operation, msgs []*driver.Message, now time.Time) {
	if len(msgs) == 0 || !t.tracing() && !t.metering() {
		return
	}
	op := at.as("receive", semconv.MessagingOperationTypeReceive)
	ctx, span := t.tracer.Start(ctx, op.spanName, t.consumerSpan(op, trace.SpanKindClient, msgs, true)...)
	defer span.End()
	t.count(ctx, op, msgs, now)
}

// died records a dead letter, in the trace of the message's publisher.
func (t *telemetry) died(ctx context.Context, at *operation, m *driver.Message) {
	reason := reasonKey.String(m.Death.Reason)
	if t.tracing() {
		op := at.as("dead-letter", semconv.MessagingOperationTypeSettle)
		_, span := t.tracer.Start(t.extract(ctx, m.Headers), op.spanName, trace.WithSpanKind(trace.SpanKindClient),
			trace.WithAttributes(append(describe(op.attributes, m), reason, attemptKey.Int(m.Attempts))...))
		span.End()
	}
	if t.metering() {
		t.deadLetters.Add(ctx, 1, at.with(reason))
	}
}

func (t *telemetry) retried(ctx context.Context, at *operation) { t.retries.Add(ctx, 1, at.add...) }
func (t *telemetry) filtered(ctx context.Context, at *operation) {
	t.filteredOut.Add(ctx, 1, at.add...)
}

// reconnected returns the function that counts a recovery: of a subscriber or, for nil, of publishing.
func (t *telemetry) reconnected(at *operation) func() {
	opts := []metric.AddOption{metric.WithAttributes(semconv.MessagingSystemNameKey.String(t.system), semconv.MessagingOperationTypeSend)}
	if at != nil {
		opts = at.add
	}
	return func() { t.reconnects.Add(context.Background(), 1, opts...) }
}
