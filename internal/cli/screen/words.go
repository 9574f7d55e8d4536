package screen

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"
)

// Count returns "1 GPU" or "2 GPUs".
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Some joins the first few items, and counts the rest.
func Some(items []string, most int) string {
	if len(items) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:most], ", "), len(items)-most)
	}
	return strings.Join(items, ", ")
}

// Ranges writes ascending indexes as "0-3,6".
func Ranges(indexes []int) string {
	var parts []string
	for first := 0; first < len(indexes); {
		last := first
		for last+1 < len(indexes) && indexes[last+1] == indexes[last]+1 {
			last++
		}
		part := strconv.Itoa(indexes[first])
		if last > first {
			part += "-" + strconv.Itoa(indexes[last])
		}
		parts, first = append(parts, part), last+1
	}
	return strings.Join(parts, ",")
}

// Number writes at most that many decimals.
func Number(value float64, decimals int) string {
	scale := math.Pow10(decimals)
	return strconv.FormatFloat(math.Round(value*scale)/scale, 'f', -1, 64)
}

// Duration writes a length of time as kubectl writes an age.
func Duration(d time.Duration) string { return duration.HumanDuration(max(d, 0)) }

// CPU writes millicores as cores.
func CPU(millicores int64) string { return Number(float64(max(millicores, 0))/1000, 3) }

// Bytes writes an amount of memory in Mi or Gi.
func Bytes(bytes int64) string {
	if bytes < 1<<30 {
		return Number(float64(max(bytes, 0))/(1<<20), 0) + "Mi"
	}
	return Number(float64(bytes)/(1<<30), 1) + "Gi"
}

var plainWord = regexp.MustCompile(`^[\w@%+:,./-][\w@%+=:,./-]*$`)

// Command joins words into a line that a POSIX shell splits into those words.
func Command(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		if quoted[i] = word; !plainWord.MatchString(word) {
			quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(quoted, " ")
}
