// A stand-in for libnvidia-ptxjitcompiler.so.1. It interprets the few PTX instructions
// that the kernel of test/gpu/cuda has, so a result comes from the kernel's own text.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_PTX = 218, ILLEGAL_ADDRESS = 700, REGISTERS = 16 };

struct thread {
	uint64_t narrow[REGISTERS], wide[REGISTERS], block, block_size, index, literals[4];
};

// operand returns NULL for what is neither a register nor a number.
static uint64_t *operand(struct thread *t, const char *text, int position) {
	unsigned n;
	if (sscanf(text, "%%rd%u", &n) == 1) return n < REGISTERS ? &t->wide[n] : NULL;
	if (sscanf(text, "%%r%u", &n) == 1) return n < REGISTERS ? &t->narrow[n] : NULL;
	if (!strcmp(text, "%ctaid.x")) return &t->block;
	if (!strcmp(text, "%ntid.x")) return &t->block_size;
	if (!strcmp(text, "%tid.x")) return &t->index;
	if (sscanf(text, "%u", &n) == 1) return t->literals[position] = n, &t->literals[position];
	return NULL;
}

// parameter finds the argument for a name in the entry's list.
static void *parameter(const char *entry, void **params, const char *type, const char *name) {
	char declared_type[8], declared_name[32];
	for (const char *at = entry; (at = strstr(at + 1, ".param ")) && at < strchr(entry, ')'); params++)
		if (sscanf(at, ".param %7s %31[^,)]", declared_type, declared_name) == 2 && !strcmp(declared_name, name))
			return strcmp(declared_type, type) ? NULL : *params;
	return NULL;
}

int standinRunThread(const char *entry, void **params, unsigned block, unsigned block_size, unsigned index,
                     char *(*translate)(unsigned long long address, size_t size)) {
	struct thread t = {.block = block, .block_size = block_size, .index = index};
	for (const char *at = strchr(entry, '{'); at; at = strchr(at + 1, ';')) {
		char op[32], text[4][32] = {""};
#define OPERAND "%*[][, ]%31[^][,;]"
		if (sscanf(at + 1, " %31[^ ;]" OPERAND OPERAND OPERAND OPERAND, op, text[0], text[1], text[2], text[3]) < 1) break;
		uint64_t *to = operand(&t, text[0], 0), *a = operand(&t, text[1], 1), *b = operand(&t, text[2], 2), *c = operand(&t, text[3], 3);
		void *place;
#define IS(name) (!strcmp(op, name))
		if (IS(".reg")) continue;
		if (IS("ret")) return SUCCESS;
		if (!to) break;
		if (IS("ld.param.u64") && (place = parameter(entry, params, ".u64", text[1]))) *to = *(uint64_t *)place;
		else if (IS("ld.param.u32") && (place = parameter(entry, params, ".u32", text[1]))) *to = *(uint32_t *)place;
		else if ((IS("mov.u32") || IS("cvta.to.global.u64")) && a) *to = *a;
		else if (IS("add.u64") && a && b) *to = *a + *b;
		else if (IS("mul.wide.u32") && a && b) *to = *a * *b;
		else if (IS("mad.lo.u32") && a && b && c) *to = (uint32_t)(*a * *b + *c);
		else if ((IS("ld.global.u32") || IS("st.global.u32")) && a) {
			uint64_t address = IS("ld.global.u32") ? *a : *to;
			uint32_t *word = (uint32_t *)translate(address, sizeof *word);
			if (!word || address % sizeof *word) return ILLEGAL_ADDRESS;
			if (IS("ld.global.u32")) *to = *word;
			else *word = *a;
		} else break;
	}
	return INVALID_PTX;
}
