package messaging

import (
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"strings"
	"sync"
	"time"
)

const idBytes = 36

// idBlocks lets sixteen IDs share an allocation. A Builder never changes what it has returned.
var idBlocks = sync.Pool{New: func() any { return new(strings.Builder) }}

// newID returns a version 7 UUID. The usual libraries take a process-wide lock
// and read the system's generator for each one; an ID need only be unique.
func newID(now time.Time) string {
	var id [16]byte
	binary.BigEndian.PutUint64(id[:8], uint64(now.UnixMilli())<<16|0x7000|rand.Uint64()>>52)
	binary.BigEndian.PutUint64(id[8:], 1<<63|rand.Uint64()>>2)
	text := [idBytes]byte{8: '-', 13: '-', 18: '-', 23: '-'}
	hex.Encode(text[:], id[:4])
	hex.Encode(text[9:], id[4:6])
	hex.Encode(text[14:], id[6:8])
	hex.Encode(text[19:], id[8:10])
	hex.Encode(text[24:], id[10:])
	block := idBlocks.Get().(*strings.Builder)
	defer idBlocks.Put(block)
	if block.Cap()-block.Len() < idBytes {
		block.Reset()
		block.Grow(16 * idBytes)
	}
	block.Write(text[:])
	return block.String()[block.Len()-idBytes:]
}
