"""Runs the compiled steps of stages, so that one call from Python makes many kernel calls.

docs/internals/architecture.md says what it works on, and `espflock.devices.steps` writes its instructions.
Each begins with up to 8 bytes: the operation, a small number, an operand, the target, and a second operand.
An operand or a target `a, b` is the word `words[words[a] + b]`. A jump's target is its place in the code.
"""

import micropython

from flockcore import const

if False:
    from typing import Any

    def call_raw(code: int, arguments: int) -> int: ...


_RAW = const(0)  # The native tier has 1. It enters other kernels with plain words, and not with objects.

# Words. A place is the index of an object that holds code, times 65536, plus an offset.
_PLACE = const(1)
_RESULT = const(2)
_ARGUMENTS = const(3)

# What it returns. A negative number is an object, which Python must call with the result.
_DONE = const(0)
_PAUSED = const(1)
_OUT_OF_RANGE = const(2)

# These have no second operand.
_MOVE = const(0)
_IF_ZERO = const(1)  # jumps if the answer is the small number
_CALL = const(2)  # the word in byte 4 takes the way back, and the words after it the operands that follow
_RETURN = const(3)  # by the way back in the small number's word; it has no target either
# These have other things in its place.
_KERNEL = const(4)  # a bit for each buffer among the small number of operands that follow
_NEXT = const(5)  # the place of a loop's body; its count is in the small number's word
# These give the target a value.
_ADD = const(6)
_SUBTRACT = const(7)
_ITEM = const(8)
_MULTIPLY = const(9)
_DIVIDE = const(10)
_SHIFT_UP = const(11)
_SHIFT_DOWN = const(12)
_AND = const(13)
_OR = const(14)
_LOAD = const(15)  # from a buffer whose elements have the small number's size
_STORE = const(16)  # the target's value

_APPEND = const(17)
_WAIT = const(18)
_IF_EQUAL = const(19)
_IF_LESS = const(20)

_CALLS_A_RUN = const(128)


@micropython.viper
def run_steps(words: ptr32, code: ptr8, addresses: ptr32, objects: object) -> int:
    """Goes on from the place in `words`. `addresses` has one for each object, in a word of the machine."""
    spare = int(uint(-1) >> 27) & 32
    calls = _CALLS_A_RUN
    place = words[_PLACE]
    while place:
        a = place >> 16 << (spare >> 5)
        start = addresses[a]
        if spare:
            start |= addresses[a + 1] << 16 << 16
        code = ptr8((place & 65535) + start)
        place = place & -65536
        while start:
            operation = code[0]
            a = words[words[code[2]] + code[3]] << spare >> spare
            if not operation:
                words[words[code[4]] + code[5]] = a
                code = ptr8(int(code) + 6)
            elif operation > _NEXT:
                b = words[words[code[6]] + code[7]] << spare >> spare
                if operation < _APPEND:
                    at = words[code[4]] + code[5]
                    if operation == _ADD:
                        a += b
                    elif operation == _SUBTRACT:
                        a -= b
                    elif operation == _ITEM:
                        if uint(b) >= uint(words[a]):
                            return _OUT_OF_RANGE
                        a = words[a + b + 1]
                    elif operation == _MULTIPLY:
                        a *= b
                    elif operation == _DIVIDE:
                        a = a // b
                    elif operation == _SHIFT_UP:
                        a <<= b
                    elif operation == _SHIFT_DOWN:
                        if b > 31:
                            b = 31
                        a >>= b
                    elif operation == _AND:
                        a &= b
                    elif operation == _OR:
                        a |= b
                    else:
                        a = 0 - a << (spare >> 5)
                        b = b * code[1] + addresses[a]
                        if spare:
                            b += addresses[a + 1] << 16 << 16
                        a = words[at]
                        if operation == _STORE:
                            ptr16(b)[0] = a
                            if code[1] == 4:
                                ptr32(b)[0] = a
                        else:
                            a = ptr8(b)[0]
                            if code[1] == 2:
                                a = (ptr16(b)[0] ^ 32768) - 32768
                            if code[1] == 4:
                                a = ptr32(b)[0]
                    words[at] = a
                elif operation == _APPEND:
                    words[a] = words[a] + 1
                    words[words[a] + a] = b
                elif operation == _WAIT:
                    words[_PLACE] = int(code) + 8 - start + place
                    words[_RESULT] = b
                    return a
                else:
                    at = 0
                    if operation == _IF_EQUAL:
                        if a == b:
                            at = 1
                    elif a < b:
                        at = 1
                    if at == code[1]:
                        code = ptr8(ptr16(code)[2] + start - 8)
                code = ptr8(int(code) + 8)
            elif operation == _KERNEL:
                at = words[code[4]] + code[5]
                b = code[7]
                i = code[1]
                code = ptr8(int(code) + 8)
                if _RAW:
                    first = _ARGUMENTS * 4 + int(words)
                    argument = ptr32(first)
                    while i:
                        i -= 1
                        v = words[words[code[0]] + code[1]]
                        if b & 1:
                            v = addresses[0 - v]
                        argument[0] = v
                        b >>= 1
                        argument = ptr32(int(argument) + 4)
                        code = ptr8(int(code) + 2)
                    words[at] = call_raw(ptr32(addresses[0 - a])[3], first)  # mp_obj_fun_bc_t has its code
                else:
                    x: Any = objects[1]  # type: ignore[index]
                    count = 0
                    while count < i:
                        v = words[words[code[0]] + code[1]] << spare >> spare
                        if b >> count & 1:
                            x[count] = objects[0 - v]  # type: ignore[index]
                        else:
                            x[count] = v
                        count += 1
                        code = ptr8(int(code) + 2)
                    kernel: Any = objects[0 - a]  # type: ignore[index]
                    p = x[0]  # a call with a star would allocate
                    q = x[1]
                    r = x[2]
                    s = x[3]
                    t = x[4]
                    u = x[5]
                    if i == 2:
                        p = kernel(p, q)
                    elif i == 3:
                        p = kernel(p, q, r)
                    elif i == 4:
                        p = kernel(p, q, r, s)
                    elif i == 5:
                        p = kernel(p, q, r, s, t)
                    elif i == 6:
                        p = kernel(p, q, r, s, t, u)
                    elif i == 7:
                        p = kernel(p, q, r, s, t, u, x[6])
                    else:
                        p = kernel(p, q, r, s, t, u, x[6], x[7])
                    words[at] = 0
                    if p:
                        words[at] = int(p)
                calls -= 1
                if not calls:
                    words[_PLACE] = int(code) - start + place
                    return _PAUSED
            elif operation == _NEXT:
                i = words[code[1]] + 1
                if words[a] >= i:
                    words[code[1]] = i
                    words[words[code[4]] + code[5]] = words[a + i]
                    code = ptr8(ptr16(code)[3] + start - 8)
                code = ptr8(int(code) + 8)
            elif operation == _IF_ZERO:
                at = 1
                if a:
                    at = 0
                if at == code[1]:
                    code = ptr8(ptr16(code)[2] + start - 6)
                code = ptr8(int(code) + 6)
            else:
                i = code[1]
                if operation == _CALL:
                    at = code[4]
                    code = ptr8(int(code) + 6)
                    words[at] = i * 2 + int(code) - start + place
                    while i:
                        i -= 1
                        at += 1
                        words[at] = words[words[code[0]] + code[1]]
                        code = ptr8(int(code) + 2)
                    place = a
                else:
                    words[_RESULT] = a
                    place = words[i]
                start = 0
    return _DONE
