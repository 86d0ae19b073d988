"""Counts the machine instructions that a sliding kernel executes."""

import math
import re

from tilegrad.triton_kernels.compat import dump_binary


def instructions_of(kernel, steps, blocks_each):
    """Of all threads, on finite input. The main loop runs `steps` times for each of a program's blocks of lanes."""
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/ +(?:@\S+ +)?(\w+)[\w.]* *(.*?) *;", dump_binary(kernel.kernel, "-sass"))
    names = [name for name, _ in lines]
    jumps = {at: int(rest.split()[-1], 16) // 16 for at, (name, rest) in enumerate(lines) if name == "BRA"}
    end = min(at for at, target in jumps.items() if at == target)  # Padding follows a jump to itself.
    loops = [range(target, at + 1) for at, target in jumps.items() if target < at < end]
    innermost = [loop for loop in loops if not any(other != loop and other[0] in loop for other in loops)]
    main = max(innermost, key=lambda loop: sum(names[at] == "FFMA" for at in loop))

    def trips(loop):
        if loop == main or main[0] in loop:
            return steps if loop == main else blocks_each
        return 0 if any(names[at] == "LDG" for at in loop) else 3  # what redoes a NaN; what stores the last rows

    each_thread = sum(math.prod(trips(loop) for loop in loops if at in loop) for at in range(end))
    return each_thread * 32 * kernel.kernel.metadata.num_warps * math.prod(kernel.grid)
