package rabbit

import (
	"bufio"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const chunkBytes = 64 << 10

var chunks = sync.Pool{New: func() any { return new([chunkBytes]byte) }}

// A socket sits between the AMQP client and the network, above TLS.
//
// The client flushes after every publish and ack, and blocks with its locks
// held when the broker stops reading. Write only queues, and one goroutine sends
// what has gathered, so system calls are merged and no caller can get stuck.
// The queue is as small as the publisher's window keeps it.
//
// A socket hides SetReadDeadline, which the client would call for every frame.
type socket struct {
	conn net.Conn // raw, or TLS over it
	raw  net.Conn
	in   *bufio.Reader
	// silence is how long a read may wait, in nanoseconds; zero is for ever.
	silence atomic.Int64
	// gate is locked to stop reading, which holds the broker back.
	gate sync.Mutex

	mu     sync.Mutex
	queued [][]byte
	writes int // the calls that queued holds
	err    error
	wake   chan struct{}
	closed chan struct{}
}

func newSocket(conn, raw net.Conn) *socket {
	s := &socket{conn: conn, raw: raw, wake: make(chan struct{}, 1), closed: make(chan struct{})}
	s.in = bufio.NewReaderSize(readerFunc(s.fill), chunkBytes)
	return s
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func (s *socket) Read(p []byte) (int, error) { return s.in.Read(p) }

func (s *socket) fill(p []byte) (int, error) {
	s.gate.Lock()
	silence := time.Duration(s.silence.Load())
	s.gate.Unlock()
	if silence > 0 {
		_ = s.conn.SetReadDeadline(time.Now().Add(silence)) // fails only when Read does too
	}
	n, err := s.conn.Read(p)
	if err != nil {
		s.fail(err)
	}
	return n, err
}

// expectTraffic fails the socket whenever the broker is silent for d.
func (s *socket) expectTraffic(d time.Duration) {
	s.silence.Store(int64(d))
	_ = s.conn.SetReadDeadline(time.Now().Add(d)) // for the read that is already waiting
}

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		// The client hands this to its caller as it is, so it has the client's type.
		return 0, &amqp.Error{Code: amqp.FrameError, Reason: s.err.Error()}
	}
	if len(s.queued) == 0 {
		signal(s.wake)
	}
	s.writes++
	for rest := p; len(rest) > 0; {
		if len(s.queued) == 0 || len(s.queued[len(s.queued)-1]) == chunkBytes {
			s.queued = append(s.queued, chunks.Get().(*[chunkBytes]byte)[:0])
		}
		last := &s.queued[len(s.queued)-1]
		n := min(len(rest), chunkBytes-len(*last))
		*last, rest = append(*last, rest[:n]...), rest[n:]
	}
	return len(p), nil
}

// send writes what is queued until the socket fails or is closed.
func (s *socket) send() {
	var batch, vector, unsent net.Buffers
	for busy := false; ; {
		select {
		case <-s.wake:
		case <-s.closed:
			return
		}
		if busy { // goroutines that are ready to write can join this batch; a lone one would only wait
			runtime.Gosched()
		}
		s.mu.Lock()
		busy, s.writes = s.writes > 1, 0
		batch, s.queued = s.queued, batch[:0]
		s.mu.Unlock()
		vector = append(vector[:0], batch...) // WriteTo consumes its own list
		unsent = vector
		if _, err := unsent.WriteTo(s.conn); err != nil {
			return // the reader fails too, once it has read why the broker hung up
		}
		for i, chunk := range batch {
			chunks.Put((*[chunkBytes]byte)(chunk[:chunkBytes]))
			batch[i] = nil
		}
	}
}

// Close drops what is queued, and never blocks.
func (s *socket) Close() error {
	s.fail(net.ErrClosed)
	return nil
}

func (s *socket) fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil {
		s.err, s.queued = err, nil
		close(s.closed)
		_ = s.raw.Close() // closing TLS would wait to send an alert
	}
}

// failure returns what ended the socket, or nil.
func (s *socket) failure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// signal leaves a token in a channel of capacity one.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
