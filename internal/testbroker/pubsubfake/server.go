// Package pubsubfake runs Google's two Pub/Sub fakes on loopback: the emulator
// from the Cloud SDK, and the in-process pstest.
//
// Neither enforces the service's limits, so a [Server] puts a guard in front
// that refuses, with InvalidArgument, what Google documents as invalid. The
// guard also counts calls and injects faults:
//
//	s := pubsubfake.SharedPstest(t)
//	t.Setenv("PUBSUB_EMULATOR_HOST", s.Addr())
//	s.FailNext("Publish", 2, codes.Unavailable)
//
// Each call of [SharedEmulator] or [SharedPstest] gives a new guard on the
// same fake, so hooks and counts are a test's own while resources are shared:
// name them with [testbroker.Namespace]. Programs use [StartEmulator] and
// [StartPstest].
//
// The emulator ignores filters. pstest applies them, but a stream from it
// carries only about 100 messages a second, so drain backlogs with Pull.
package pubsubfake

import (
	"context"
	"math"
	"net"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/iam/apiv1/iampb"
	pb "cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	"github.com/ferry/ferry/internal/testbroker"
)

// Server is a fake behind a guard. Its methods are safe for concurrent use.
type Server struct {
	fake     *fake
	ownsFake bool
	addr     string
	grpc     *grpc.Server
	wg       sync.WaitGroup

	before, after hookList

	mu         sync.Mutex
	calls      map[string]int
	violations []string
	serveIAM   bool
	streams    map[*stream]struct{}
}

var (
	// Tests are too short to repay the JVM's optimizing compiler.
	sharedEmulator = testbroker.Share(func() (*fake, error) { return startEmulator("-XX:TieredStopAtLevel=1") })
	sharedPstest   = testbroker.Share(startPstest)
)

// SharedEmulator returns a guard that lasts until the test ends, on the test
// process's one emulator.
func SharedEmulator(t testing.TB) *Server {
	t.Helper()
	return guardForTest(t, sharedEmulator(t))
}

// SharedPstest returns a guard that lasts until the test ends, on the test
// process's one pstest.
func SharedPstest(t testing.TB) *Server {
	t.Helper()
	return guardForTest(t, sharedPstest(t))
}

// StartEmulator starts a private emulator, which the caller must close. The
// error is a [testbroker.MissingError] if it is not installed.
func StartEmulator() (*Server, error) { return StartEmulatorWith("") }

// StartEmulatorWith is [StartEmulator] with options for Java.
func StartEmulatorWith(javaOptions string) (*Server, error) {
	return guardAndOwn(startEmulator(javaOptions))
}

// StartPstest starts a private pstest, which the caller must close.
func StartPstest() (*Server, error) { return guardAndOwn(startPstest()) }

// Addr returns the guard's host:port, for PUBSUB_EMULATOR_HOST.
func (s *Server) Addr() string { return s.addr }

// DirectAddr returns the host:port behind the guard, for benchmarks.
func (s *Server) DirectAddr() string { return s.fake.conn.Target() }

// Close stops the guard, and the fake too unless it is shared.
func (s *Server) Close() {
	s.grpc.Stop()
	s.wg.Wait()
	if s.ownsFake {
		s.fake.Close()
	}
}

func guardForTest(t testing.TB, f *fake) *Server {
	t.Helper()
	s, err := guard(f)
	testbroker.Require(t, err)
	t.Cleanup(s.Close)
	return s
}

func guardAndOwn(f *fake, err error) (*Server, error) {
	if err != nil {
		return nil, err
	}
	s, err := guard(f)
	if err != nil {
		f.Close()
		return nil, err
	}
	s.ownsFake = true
	return s, nil
}

func guard(f *fake) (s *Server, err error) {
	s = &Server{fake: f, calls: map[string]int{}, streams: map[*stream]struct{}{}}
	s.grpc = newGRPCServer(grpc.UnknownServiceHandler(s.handle))
	s.addr, err = serve(s.grpc)
	return s, err
}

// newGRPCServer takes messages of any size, so that it is checkRequest that
// refuses one, with the service's error.
func newGRPCServer(opts ...grpc.ServerOption) *grpc.Server {
	return grpc.NewServer(append(opts,
		grpc.MaxRecvMsgSize(math.MaxInt32),
		grpc.WaitForHandlers(true),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
	)...)
}

func serve(server *grpc.Server) (addr string, err error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	go func() { _ = server.Serve(listener) }() // returns when the server stops
	return listener.Addr().String(), nil
}

// fake is a running emulator or pstest, and what its guards share.
type fake struct {
	conn *grpc.ClientConn
	stop func()
	iam  policyStore
	// pushing holds the names of the push subscriptions that were set up through a guard.
	pushing sync.Map
}

// connect waits until the fake at addr answers. It calls stop if it fails.
func connect(addr string, stop func()) (*fake, error) {
	conn, err := grpc.NewClient(addr,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithNoProxy(),
		grpc.WithIdleTimeout(0), // a later reconnect would look like a goroutine leak
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))
	if err != nil {
		stop()
		return nil, err
	}
	f := &fake{conn: conn, stop: stop, iam: policyStore{policies: map[string]*iampb.Policy{}}}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if _, err := pb.NewPublisherClient(conn).ListTopics(ctx, &pb.ListTopicsRequest{Project: "projects/ready"}, grpc.WaitForReady(true)); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

func (f *fake) Close() {
	_ = f.conn.Close()
	f.stop()
}
