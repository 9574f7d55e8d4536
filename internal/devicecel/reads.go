package devicecel

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/google/cel-go/common/ast"
	"github.com/google/cel-go/common/operators"
	"github.com/google/cel-go/common/overloads"
	"github.com/google/cel-go/common/types"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/dynamic-resource-allocation/cel"

	"github.com/gpupack/gpupack/internal/compact"
)

// Variable is the input of a claim's CEL expressions.
const Variable = "device"

// reads is what an expression may read of a device, apart from its driver and
// whether it allows multiple allocations. It errs on the side of too much.
type reads struct {
	attributes, capacities mapReads
}

// mapReads is what is read of device.attributes or device.capacity, in any domain.
type mapReads struct {
	// names is set if it matters which entries there are, and all if their values matter too.
	names, all bool
	byID       map[string]*entryReads
}

type entryReads struct {
	// anyUse is set unless the entry is only tested for presence, or for being one of literals.
	anyUse   bool
	literals sets.Set[string]
	// longest is the most characters in any of literals.
	longest int
}

func (m *mapReads) entry(id string) *entryReads {
	if m.byID == nil {
		m.byID = map[string]*entryReads{}
	}
	if m.byID[id] == nil {
		m.byID[id] = &entryReads{literals: sets.New[string]()}
	}
	return m.byID[id]
}

// ID returns the part of an attribute's or capacity's name that follows its domain, if it has one.
func ID(name resourceapi.QualifiedName) string {
	if _, id, qualified := strings.Cut(string(name), "/"); qualified {
		return id
	}
	return string(name)
}

// view returns all that the expression can learn from a property, or "" if that is nothing.
// No two lists of views join to the same string.
func (r *reads) view(p *compact.Property) string {
	m := &r.attributes
	switch {
	case p.Capacity != nil:
		m = &r.capacities
	case p.Attribute == nil:
		return ""
	}
	if m.all || p.Malformed {
		return p.Encoded
	}
	entry := m.byID[ID(p.Name)]
	switch {
	case entry == nil && m.names:
		return partialView(p, "")
	case entry == nil:
		return ""
	}
	text, isText := p.Text()
	if entry.anyUse || !isText || entry.literals.Has(text) {
		return p.Encoded
	}
	// All strings that equal none of the literals give the same result, so a selector for one UUID
	// is not run for each GPU. An evaluation's cost is limited, though, and that of a comparison is
	// the length of the shorter string.
	return partialView(p, strconv.Itoa(min(utf8.RuneCountInString(text), entry.longest)))
}

// partialView stands for a property of which only the name and one detail matter. Its first byte
// starts no protobuf field, and its second tells an attribute from a capacity.
func partialView(p *compact.Property, detail string) string {
	return "\x00" + p.Encoded[:1] + string(p.Name) + "\x00" + detail + "\x00"
}

// path is a part of the device that a subexpression stands for. The zero path is any other value.
type path struct {
	depth depth
	// of is nil for the device itself, and id is set for an entry.
	of *mapReads
	id string
}

type depth int

const (
	noPath    depth = iota
	atDevice        // device
	atDomains       // device.attributes
	atDomain        // device.attributes["gpu.nvidia.com"]
	atEntry         // device.attributes["gpu.nvidia.com"].uuid
)

// scope has the paths that variables stand for.
type scope map[string]path

func (s scope) with(name string, p path) scope {
	inner := maps.Clone(s)
	inner[name] = p
	return inner
}

// readsOf follows each path from the device as far as its steps are constant. Whatever else is
// done with a path counts as reading all that lies below it.
func readsOf(compiled *cel.CompilationResult) *reads {
	r := &reads{}
	if compiled.Error != nil {
		return r
	}
	parsed, issues := compiled.Environment.Parse(compiled.Expression)
	if issues.Err() != nil {
		r.use(path{depth: atDevice})
		return r
	}
	r.use(r.visit(parsed.NativeRep().Expr(), scope{Variable: {depth: atDevice}}))
	return r
}

// use notes that anything may be done with a path.
func (r *reads) use(p path) {
	switch p.depth {
	case noPath:
	case atDevice:
		r.attributes.all, r.capacities.all = true, true
	case atDomains, atDomain:
		p.of.all = true
	case atEntry:
		p.of.entry(p.id).anyUse = true
	}
}

func (r *reads) useAll(s scope, expressions ...ast.Expr) {
	for _, e := range expressions {
		r.use(r.visit(e, s))
	}
}

// visit notes what an expression reads. If it is a path, the caller notes what is done with that.
func (r *reads) visit(e ast.Expr, s scope) path {
	switch e.Kind() {
	case ast.LiteralKind:
	case ast.IdentKind:
		if p, known := s[e.AsIdent()]; known || !strings.HasPrefix(e.AsIdent(), ".") {
			return p
		}
		r.use(path{depth: atDevice}) // A leading dot can reach a variable that another hides.
	case ast.SelectKind:
		selection := e.AsSelect()
		operand := r.visit(selection.Operand(), s)
		if !selection.IsTestOnly() {
			return r.step(operand, selection.FieldName())
		}
		r.testPresence(operand, selection.FieldName())
	case ast.CallKind:
		return r.visitCall(e.AsCall(), s)
	case ast.ComprehensionKind:
		r.visitComprehension(e.AsComprehension(), s)
	case ast.ListKind:
		r.useAll(s, e.AsList().Elements()...)
	case ast.MapKind:
		for _, entry := range e.AsMap().Entries() {
			r.useAll(s, entry.AsMapEntry().Key(), entry.AsMapEntry().Value())
		}
	default:
		r.use(path{depth: atDevice})
	}
	return path{}
}

// step returns the path of a field, or of a constant key.
func (r *reads) step(p path, name string) path {
	switch {
	case p.depth == atDevice && name == "attributes":
		return path{depth: atDomains, of: &r.attributes}
	case p.depth == atDevice && name == "capacity":
		return path{depth: atDomains, of: &r.capacities}
	case p.depth == atDevice && (name == "driver" || name == "allowMultipleAllocations"):
	case p.depth == atDomains:
		// A domain without entries reads as an empty map, so it does not matter which others it has.
		return path{depth: atDomain, of: p.of}
	case p.depth == atDomain:
		p.of.entry(name)
		return path{depth: atEntry, of: p.of, id: name}
	default:
		r.use(p)
	}
	return path{}
}

func (r *reads) testPresence(p path, name string) {
	if p.depth == atDomain {
		p.of.entry(name)
	} else {
		r.useNames(p)
	}
}

// useNames notes that a path is counted, or searched for a key.
func (r *reads) useNames(p path) {
	if p.depth == atDomains || p.depth == atDomain {
		p.of.names = true
	} else {
		r.use(p)
	}
}

func (r *reads) visitCall(call ast.CallExpr, s scope) path {
	function, args := call.FunctionName(), call.Args()
	if call.IsMemberFunction() {
		args = append([]ast.Expr{call.Target()}, args...)
	}
	if function == overloads.Size && len(args) == 1 {
		r.useNames(r.visit(args[0], s))
		return path{}
	}
	if len(args) != 2 {
		r.useAll(s, args...)
		return path{}
	}
	left, right := r.visit(args[0], s), r.visit(args[1], s)
	leftText, leftIsText := textOf(args[0])
	rightText, rightIsText := textOf(args[1])
	isOptional := function == operators.OptSelect || function == operators.OptIndex
	isEquality := function == operators.Equals || function == operators.NotEquals
	switch {
	case function == operators.Index && rightIsText:
		return r.step(left, rightText)
	case function == operators.Index && left.depth == atDomains:
		r.use(right)
		return r.step(left, "")
	case isOptional && rightIsText && left.depth == atDomains:
		r.useNames(left)
		return r.step(left, rightText)
	case isOptional && rightIsText && left.depth == atDomain:
		r.use(r.step(left, rightText))
	case isEquality && rightIsText:
		r.compare(left, rightText)
	case isEquality && leftIsText:
		r.compare(right, leftText)
	case function == operators.In && leftIsText:
		r.testPresence(right, leftText)
	case function == operators.In && isListOfTexts(args[1]):
		for _, element := range args[1].AsList().Elements() {
			text, _ := textOf(element)
			r.compare(left, text)
		}
	default:
		r.use(left)
		r.use(right)
	}
	return path{}
}

// compare notes that a path is tested for being equal to a literal.
func (r *reads) compare(p path, literal string) {
	if p.depth == atEntry {
		entry := p.of.entry(p.id)
		entry.literals.Insert(literal)
		entry.longest = max(entry.longest, utf8.RuneCountInString(literal))
	} else {
		r.use(p)
	}
}

func (r *reads) visitComprehension(c ast.ComprehensionExpr, s scope) {
	// cel.bind is a loop over nothing, whose accumulator is the variable.
	if over := c.IterRange(); over.Kind() == ast.ListKind && over.AsList().Size() == 0 {
		r.useAll(s.with(c.AccuVar(), r.visit(c.AccuInit(), s)), c.Result())
		return
	}
	r.useAll(s, c.IterRange(), c.AccuInit())
	after := s.with(c.AccuVar(), path{})
	r.useAll(after.with(c.IterVar(), path{}).with(c.IterVar2(), path{}), c.LoopCondition(), c.LoopStep())
	r.useAll(after, c.Result())
}

func textOf(e ast.Expr) (string, bool) {
	text, isText := e.AsLiteral().(types.String)
	return string(text), isText
}

func isListOfTexts(e ast.Expr) bool {
	isOther := func(element ast.Expr) bool {
		_, isText := textOf(element)
		return !isText
	}
	return e.Kind() == ast.ListKind && e.AsList().Size() > 0 && !slices.ContainsFunc(e.AsList().Elements(), isOther)
}
