// Allocates and sorts, so that the collector runs too.
package main

import (
	"sort"
	"strconv"
	"time"
)

//go:noinline
func fill(count int) {
	var names []string
	for number := 0; number < count; number++ {
		names = append(names, strconv.Itoa(number*7919%10007))
	}
	sort.Strings(names)
}

func main() {
	for start := time.Now(); time.Since(start) < 5*time.Second; {
		fill(100000)
	}
}
