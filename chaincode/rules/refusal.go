package rules

import "fmt"

// refusalCode is the prefix of a refusal's error message. Clients dispatch on the code; the text after it is for
// people.
type refusalCode string

const (
	codeInvalid   refusalCode = "invalid"   // the argument is invalid
	codeForbidden refusalCode = "forbidden" // the caller's role, organisation or client is not allowed
	codeMissing   refusalCode = "missing"   // no such job or chunk
	codePhase     refusalCode = "phase"     // the call is too early or too late, or the job has ended
	codeRepeated  refusalCode = "repeated"  // the write-once key exists
)

// errorf returns a refusal with this code and a formatted message.
func (c refusalCode) errorf(format string, values ...any) error {
	return fmt.Errorf("%s: %s", c, fmt.Sprintf(format, values...))
}

// errorUnless returns nil if condition is true, and a refusal otherwise. Rules pass their checks to cmp.Or, which
// returns the first refusal.
func (c refusalCode) errorUnless(condition bool, format string, values ...any) error {
	if condition {
		return nil
	}
	return c.errorf(format, values...)
}
