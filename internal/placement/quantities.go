package placement

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/google/cel-go/common/ast"
	"github.com/google/cel-go/common/operators"
	"github.com/google/cel-go/common/types"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/devicecel"
)

// longExponent finds an exponent of three digits or more. Parsing the quantity to
// see its size could stall already.
var longExponent = regexp.MustCompile(`[eE][-+]?0*[1-9]\d{2}`)

var (
	errOutOfRange = errors.New("is out of range")
	errComputed   = errors.New("must be a literal or an attribute of " + devicecel.Variable)
)

// checkQuantities refuses a request that could come to a quantity such as
// 1e2000000000. The API server stores it, and comparing it with another would
// write out all of its digits.
func (rs *Resolver) checkQuantities(option *resourceapi.DeviceSubRequest) error {
	for name, quantity := range ptr.Deref(option.Capacity, resourceapi.CapacityRequirements{}).Requests {
		if size := math.Abs(quantity.AsApproximateFloat64()); size > math.MaxInt64 || math.IsNaN(size) {
			return fmt.Errorf("capacity %.64q %w", name, errOutOfRange)
		}
	}
	for i, selector := range option.Selectors {
		if err := rs.checkExpression(ptr.Deref(selector.CEL, resourceapi.CELDeviceSelector{}).Expression); err != nil {
			return fmt.Errorf("a quantity in selectors[%d] %w", i, err)
		}
	}
	for i, attribute := range option.DerivedAttributes {
		if err := rs.checkExpression(attribute.Expression); err != nil {
			return fmt.Errorf("a quantity in derivedAttributes[%d] %w", i, err)
		}
	}
	return nil
}

func (rs *Resolver) checkExpression(source string) error {
	if !strings.Contains(source, "quantity") && !strings.Contains(source, "isQuantity") {
		return nil
	}
	err, known := rs.quantityErrors[source]
	if known {
		return err
	}
	// Kubernetes' parser, with its macros, is reachable only through a compiled expression. An
	// expression that it cannot parse is never evaluated, and so needs no check.
	if parsed, issues := rs.celCache.GetOrCompile("true").Environment.Parse(source); issues.Err() == nil {
		err = checkCalls(ast.NavigateAST(parsed.NativeRep()))
	}
	if len(rs.quantityErrors) >= maxSelectors {
		clear(rs.quantityErrors)
	}
	rs.quantityErrors[source] = err
	return err
}

// checkCalls allows a quantity to be made only from a literal without a long exponent, or from
// an attribute that a driver has published.
func checkCalls(root ast.NavigableExpr) error {
	comprehensions := ast.MatchDescendants(root, ast.KindMatcher(ast.ComprehensionKind))
	shadowed := slices.ContainsFunc(comprehensions, func(e ast.NavigableExpr) bool {
		c := e.AsComprehension()
		return slices.Contains([]string{c.IterVar(), c.IterVar2(), c.AccuVar()}, devicecel.Variable)
	})
	for _, e := range ast.MatchDescendants(root, ast.KindMatcher(ast.CallKind)) {
		call := e.AsCall()
		if name := strings.TrimPrefix(call.FunctionName(), "."); name != "quantity" && name != "isQuantity" {
			continue
		}
		for _, argument := range call.Args() {
			text, isLiteral := argument.AsLiteral().(types.String)
			switch {
			case isLiteral && longExponent.MatchString(string(text)):
				return errOutOfRange
			case !isLiteral && (shadowed || !readsDevice(argument)):
				return errComputed
			}
		}
	}
	return nil
}

// readsDevice reports whether an expression is a path such as device.attributes['a'].b.
func readsDevice(e ast.Expr) bool {
	switch {
	case e.Kind() == ast.SelectKind:
		return readsDevice(e.AsSelect().Operand())
	case e.Kind() == ast.CallKind && e.AsCall().FunctionName() == operators.Index:
		return readsDevice(e.AsCall().Args()[0])
	default:
		return e.AsIdent() == devicecel.Variable
	}
}
