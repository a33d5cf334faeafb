package messaging

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/ferry/ferry/messaging/driver"
)

const (
	headerTraceParent = "traceparent"
	headerTraceState  = "tracestate"
	headerBaggage     = "baggage"
)

func isTraceHeader(name string) bool {
	return name == headerTraceParent || name == headerTraceState || name == headerBaggage
}

var w3c = propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{})

// Stamp returns copies of msgs as Publish would send them under ctx: with an ID,
// and with ctx's trace and baggage in their headers. It is for a [Publisher] that
// stores messages to be sent later. A nil p stands for the W3C formats.
func Stamp(ctx context.Context, p propagation.TextMapPropagator, msgs []Message) []Message {
	if p == nil {
		p = w3c
	}
	msgs, fields, now := slices.Clone(msgs), traceHeaders(ctx, p), time.Now()
	for i := range msgs {
		if msgs[i].ID == "" {
			msgs[i].ID = newID(now)
		}
		msgs[i].Headers = withTrace(msgs[i].Headers, fields)
	}
	return msgs
}

// inject has the messages carry ctx's trace and baggage. With keep set, a message
// that has a trace of its own keeps it: it is being forwarded by a caller that has none.
func (t *telemetry) inject(ctx context.Context, msgs []driver.Message, keep bool) {
	if t.w3c && !inTrace(ctx) && baggage.FromContext(ctx).Len() == 0 {
		return
	}
	fields := traceHeaders(ctx, t.propagator)
	for i := range msgs {
		if _, traced := msgs[i].Headers[headerTraceParent]; !traced || !keep {
			msgs[i].Headers = withTrace(msgs[i].Headers, fields)
		}
	}
}

var noSpan = trace.SpanFromContext(context.Background())

// inTrace reports whether ctx has a valid span. Most have none at all, which is quicker to tell.
func inTrace(ctx context.Context) bool {
	span := trace.SpanFromContext(ctx)
	return span != noSpan && span.SpanContext().IsValid()
}

// traceHeaders returns ctx's trace and baggage, within the limit of a header.
func traceHeaders(ctx context.Context, p propagation.TextMapPropagator) map[string]string {
	fields := propagation.MapCarrier{}
	p.Inject(ctx, fields)
	for name, list := range fields {
		if len(list) > driver.MaxHeaderValueBytes { // baggage and trace state may lose their last members
			fields[name] = list[:max(strings.LastIndexByte(list[:driver.MaxHeaderValueBytes+1], ','), 0)]
		}
	}
	maps.DeleteFunc(fields, func(_, value string) bool { return value == "" })
	return fields
}

// withTrace returns headers with fields added, and changes neither.
func withTrace(headers, fields map[string]string) map[string]string {
	if len(fields) == 0 {
		return headers
	}
	merged := make(map[string]string, len(headers)+len(fields))
	maps.Copy(merged, headers)
	if fields[headerTraceParent] != "" {
		delete(merged, headerTraceState) // it belongs to the trace that is replaced
	}
	maps.Copy(merged, fields)
	return merged
}

// mayCarryTrace tells from a message's header names and values whether extract
// could find anything. Looking through a few costs less than looking two up.
func (t *telemetry) mayCarryTrace(headers []string) bool {
	return !t.w3c || slices.ContainsFunc(headers, isTraceHeader)
}

// extract adds the trace and baggage in headers to ctx.
func (t *telemetry) extract(ctx context.Context, headers map[string]string) context.Context {
	return t.propagator.Extract(ctx, propagation.MapCarrier(headers))
}

// origin returns the span that published a message, which may be invalid.
func (t *telemetry) origin(m *driver.Message) trace.SpanContext {
	if t.w3c && m.Headers[headerTraceParent] == "" {
		return trace.SpanContext{}
	}
	return trace.SpanContextFromContext(t.extract(context.Background(), m.Headers))
}
