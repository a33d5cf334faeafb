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

// An idMaker makes version 7 UUIDs for one goroutine. The usual libraries take a
// process-wide lock and read the system's generator for each; an ID need only be unique.
type idMaker struct {
	// block lets sixteen IDs share an allocation. A Builder never changes what it has returned.
	block strings.Builder
}

func (k *idMaker) next(now time.Time) string {
	var id [16]byte
	binary.BigEndian.PutUint64(id[:8], uint64(now.UnixMilli())<<16|0x7000|rand.Uint64()>>52)
	binary.BigEndian.PutUint64(id[8:], 1<<63|rand.Uint64()>>2)
	text := [idBytes]byte{8: '-', 13: '-', 18: '-', 23: '-'}
	hex.Encode(text[:], id[:4])
	hex.Encode(text[9:], id[4:6])
	hex.Encode(text[14:], id[6:8])
	hex.Encode(text[19:], id[8:10])
	hex.Encode(text[24:], id[10:])
	if k.block.Cap()-k.block.Len() < idBytes {
		k.block.Reset()
		k.block.Grow(16 * idBytes)
	}
	k.block.Write(text[:])
	return k.block.String()[k.block.Len()-idBytes:]
}

var idMakers = sync.Pool{New: func() any { return new(idMaker) }}

func newID(now time.Time) string {
	k := idMakers.Get().(*idMaker)
	defer idMakers.Put(k)
	return k.next(now)
}
