// Each new goroutine outgrows its stack, again and again. It links C code, and has inlined calls.
package main

// static int one(void) { return 1; }
import "C"

import "time"

var sink int

func innermost(value int) int { return value*sink + value>>7 }

func middle(value int) int { return innermost(value) ^ innermost(value+sink) }

//go:noinline
func grow(depth int) int {
	var frame [64]int
	frame[depth%64] = middle(depth)
	if depth > 0 {
		sink += grow(depth - 1)
	}
	return frame[sink&63]
}

func main() {
	done := make(chan int)
	for start := time.Now(); time.Since(start) < 2*time.Second; <-done {
		go func() { done <- grow(500) }()
	}
	sink += int(C.one())
}
