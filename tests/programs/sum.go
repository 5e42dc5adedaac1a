// A loop that uses FMA and BMI when it is built for x86-64-v3.
package main

import (
	"fmt"
	"os"
)

func main() {
	total := 0.5
	for i := 0; i < 1000; i++ {
		total = total*0.5 + float64(i<<len(os.Args))
	}
	fmt.Println(total)
}
