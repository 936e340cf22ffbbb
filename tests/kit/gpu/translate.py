"""A filter that turns preprocessed CUDA C++ into plain C++ for the software GPU.

Every rewrite keeps the lines where they are, so the compiler's errors name the kernels' own files.
"""

import re
import sys

TYPES = {
    "pred": "bool",
    "f16": "_Float16",
    "f32": "float",
    "f64": "double",
}
TYPES |= {f"{kind}{bits}": f"ptx::u{bits}" for kind in "bu" for bits in (8, 16, 32, 64)}
TYPES |= {f"s{bits}": f"int{bits}_t" for bits in (8, 16, 32, 64)}
CONSTRAINTS = {"h": "u16", "r": "u32", "n": "u32", "l": "u64", "f": "f32", "d": "f64"}
# Spaces, cache hints, scopes, vector lengths, and the rounding that the CPU does anyway.
IGNORED = {"global", "ca", "cg", "cs", "nc", "cta", "gl", "gpu", "sys", "v2", "v4", "rn"}
# A poll takes about a microsecond on a GPU, and up to two milliseconds here.
POLL_DIVISOR = 16

STRING = r'"(?:[^"\\]|\\.)*"'


def split(text: str, separator: str) -> list[str]:
    """Split at the separators that no bracket or string encloses."""
    parts, depth = [""], 0
    for token in re.findall(rf"{STRING}|.", text, re.DOTALL):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def joined(text: str) -> str:
    """What the string literals of a text hold together."""
    return "".join(literal[1:-1] for literal in re.findall(STRING, text))


def instruction(text: str, operands: list[str]) -> str:
    """`ld.volatile.global.u32 %0, [%1]` becomes `ptx::ld_volatile<ptx::u32>(value, address);`."""
    opcode, _, rest = text.strip().partition(" ")
    if opcode == ".reg":
        kind, _, names = rest.strip().partition(" ")
        return f"{TYPES[kind[1:]]} {names};"
    words = [word for word in opcode.split(".") if word not in IGNORED]
    name = "_".join(word for word in words if word not in TYPES)
    types = ", ".join(TYPES[word] for word in words if word in TYPES)
    rest = re.sub(r"%%([a-z][\w.]*)", lambda it: f"ptx::{it[1].replace('.', '_')}()", rest)
    rest = rest.replace("[", "(").replace("]", ")")
    rest = re.sub(r"%(\d+)", lambda it: operands[int(it[1])], rest)
    return f"ptx::{name}{f'<{types}>' if types else ''}({rest});"


def assembly(statement: re.Match[str]) -> str:
    """An `asm` statement becomes a block of calls to the functions of device/ptx.h."""
    template, *lists = split(statement[1], ":")
    operands = []
    for operand in (it for part in lists[:2] for it in split(part, ",") if it):
        constraint, value = joined(operand), operand.rpartition('"')[2]
        is_input = constraint in CONSTRAINTS
        operands.append(f"{TYPES[CONSTRAINTS[constraint]]}{value}" if is_input else value)
    text = re.sub(r"\\[nt]", " ", joined(template)).strip().removeprefix("{").removesuffix("}")
    calls = [instruction(it, operands) for it in text.split(";") if it.strip()]
    block = f"do {{ {' '.join(calls)} }} while (0);".replace("\n", " ")
    return block + "\n" * statement[0].count("\n")


def translate(source: str) -> str:
    """The C++ for a whole file, which ends with the table of its kernels."""
    table = []

    def kernel(head: re.Match[str]) -> str:
        bounds, name, parameters = head.groups()
        most_threads = split(bounds or "1024", ",")[0]
        table.append(f'softgpu::describe<{name}>("{name}", {most_threads}),\n')
        # All threads read one copy, as they do in a GPU's constant memory.
        parameters = re.sub(r"(const \w+) (\w+)", r"\1& \2", parameters)
        return f"static void {name}({parameters})" + "\n" * head[0].partition(name)[0].count("\n")

    # A cast goes through the GPU's page table, unless it only finds a member's address.
    source = re.sub(r"(?<!u64\(&\()\((?:const )?\w+ ?\*\)", r"\g<0>(softgpu::Address)", source)
    source = re.sub(rf'\basm\s*(?:volatile\s*)?\(((?:{STRING}|[^";])*)\)\s*;', assembly, source)
    source = re.sub(
        r"__shared__\s+([^;\[]+?)\s+(\w+)((?:\[[^;]*\])?);",
        r"static char \2_key; auto& \2 = softgpu::shared<\1\3>(&\2_key);",
        source,
    )
    source = re.sub(
        r'extern "C"\s+__global__\s+void\s+(?:__launch_bounds__\(([^{]*?)\)\s+)?(\w+)\(([^)]*)\)',
        kernel,
        source,
    )
    source, counts = re.subn(r"(const u32 \w*POLLS\w* = \d+)", rf"\1 / {POLL_DIVISOR}", source)
    if not counts:
        sys.exit("translate.py: no constant is named POLLS, so a kernel would take seconds to stop")
    return f"{source}\nconst softgpu::Kernel softgpu::KERNELS[] = {{\n{''.join(table)}{{}}}};\n"


if __name__ == "__main__":
    sys.stdout.write(translate(sys.stdin.read()))
