// Eight goroutines each call nap five times. It sleeps for 10 ms at the bottom of a stack that must grow.
package main

import (
	"fmt"
	"runtime"
	"time"
)

//go:noinline
func deep(levels int) int {
	var room [128]int
	if levels == 0 {
		time.Sleep(10 * time.Millisecond)
		return 0
	}
	room[levels%128] = deep(levels-1) + 1
	return room[levels%128]
}

//go:noinline
func nap() int {
	return deep(100)
}

func main() {
	// Only a signal can take the CPU from this one.
	go func() {
		for {
		}
	}()
	results := make(chan int)
	for i := 0; i < 8; i++ {
		go func() {
			results <- nap() + nap() + nap() + nap() + nap()
		}()
	}
	total := 0
	for i := 0; i < 8; i++ {
		total += <-results
		runtime.GC()
	}
	fmt.Println(total)
}
