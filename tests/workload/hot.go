// A program whose hot function is too large to inline without a profile.
package main

var sink uint64

// A function that calls nothing has no frame, and would hide its caller from a stack walk.
//
//go:noinline
func keep(x uint64) uint64 { return x }

func mix(x uint64) uint64 {
	for round := uint64(0); round < 8; round++ {
		x = (x ^ x>>30 ^ round) * 0xbf58476d1ce4e5b9
		x = (x ^ x>>27 ^ round) * 0x94d049bb133111eb
		x = (x ^ x>>31 ^ round) * 0xbf58476d1ce4e5b9
		x = (x ^ x>>29 ^ round) * 0x94d049bb133111eb
		x = (x ^ x>>28 ^ round) * 0xbf58476d1ce4e5b9
		x = (x ^ x>>26 ^ round) * 0x94d049bb133111eb
		x = (x ^ x>>25 ^ round) * 0xbf58476d1ce4e5b9
		x = (x ^ x>>24 ^ round) * 0x94d049bb133111eb
	}
	return keep(x)
}

func main() {
	for step := uint64(0); step < 5000000; step++ {
		sink += mix(step)
	}
}
