package chaos

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ferry/ferry/internal/testbroker/pubsubfake"
	"github.com/ferry/ferry/messaging/driver"
)

// refusePublishing leaves a broker that delivers messages and takes none.
func refusePublishing(t *testing.T, s *stage) {
	if s.fake == nil {
		must(t, s.cluster.Nodes[0].SetMemoryAlarm(true))
		return
	}
	s.fake.Before(func(ctx context.Context, call pubsubfake.Call) error {
		if call.Method == "Publish" {
			<-ctx.Done()
		}
		return ctx.Err()
	})
}

func goSilent(_ *testing.T, s *stage) { s.proxies[0].BlackHole() }

func TestMemory(t *testing.T) {
	if !long {
		t.Skip("it takes minutes; make chaos runs it")
	}
	// Each limit, in MiB, is well under what a client would hold if it kept the load.
	cases := []struct {
		name, role string
		load       load
		strike     func(*testing.T, *stage)
		limit      float64
	}{
		{"backlog", "backlog", load{Messages: 1_000_000, Size: 256}, nil, 48},
		{"retries", "retries", load{Messages: 100_000, Size: 2 << 10}, nil, 96},
		{"largest bodies", "backlog", load{Messages: 200, Size: driver.MaxBodyBytes}, nil, 384},
		{"largest bodies after small", "backlog", load{Primer: 20_000, Messages: 200, Size: driver.MaxBodyBytes}, nil, 384},
		{"largest bodies ordered", "backlog", load{Messages: 200, Size: driver.MaxBodyBytes, Ordered: true}, nil, 384},
		{"refusing", "refused", load{Messages: 20_000, Size: 16 << 10}, refusePublishing, 192},
		{"silent", "refused", load{}, goSilent, 192},
	}
	brokers := []struct {
		name string
		// most is the number of messages that it delivers in reasonable time. Past that, fewer and larger ones stand in.
		most  int
		stage func(*testing.T) *stage
	}{
		{"RabbitMQ", 1_000_000, func(t *testing.T) *stage {
			s := rabbitStage(t, 1)
			s.target.URL, _, _ = strings.Cut(s.target.URL, "?") // a short heartbeat would cut a silent link, and free its buffers
			return s
		}},
		{"emulator pull", 100_000, func(t *testing.T) *stage { return pubsubStage(t, pubsubfake.StartEmulator, "pull") }},
		{"emulator stream", 50_000, func(t *testing.T) *stage { return pubsubStage(t, pubsubfake.StartEmulator, "stream") }},
	}
	for _, b := range brokers {
		t.Run(b.name, func(t *testing.T) {
			for _, c := range cases {
				t.Run(c.name, func(t *testing.T) {
					if c.load.Messages > b.most {
						c.load.Messages, c.load.Size = b.most, c.load.Size*c.load.Messages/b.most
					}
					s := b.stage(t)
					client := spawn(t, t.ArtifactDir(), orders{target: s.target, Role: c.role, Load: c.load})
					if c.strike != nil {
						must(t, client.Await(func() error {
							if !strings.Contains(client.output(), readyLine) {
								return fmt.Errorf("it has not said %q", readyLine)
							}
							return nil
						}))
						c.strike(t, s)
					}
					client.wait(t, 15*time.Minute)

					var early, late float64
					out := client.output()
					_, err := fmt.Sscanf(out[max(strings.LastIndex(out, "heap: "), 0):], heapLine, &early, &late)
					must(t, err)
					t.Logf("%+v: at most %.0f MiB in use in the first half of the run, and %.0f MiB in the second", c.load, early, late)
					switch {
					case max(early, late) <= c.limit:
					case b.name == "emulator stream" && c.load.Ordered:
						t.Skipf("over the limit of %.0f MiB: the emulator ignores a stream's bound, and sends 100 ordered messages in one reply", c.limit)
					default:
						t.Errorf("the limit is %.0f MiB", c.limit)
					}
				})
			}
		})
	}
}
