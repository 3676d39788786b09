# shellcheck shell=bash
# Sourced by run.sh, test.sh and .ci/lint. `use_venv run` or `use_venv dev` makes .venv ready and puts it on PATH.

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=$root/.venv

fail() {
    echo "espflock: $*" >&2
    exit 2
}

is_recent_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

create_venv() {
    local python
    for python in python3 python3.{11..19} python ''; do
        [[ $python ]] || fail "Python 3.11 or later is needed, and none is on PATH. Install one and run this again."
        is_recent_python "$python" && break
    done
    rm -rf "$venv"
    mkdir "$venv"
    touch "$venv/unfinished"
    "$python" -m venv "$venv" ||
        fail "$python cannot make a virtual environment. On Debian or Ubuntu: sudo apt install python3-venv"
}

# A venv holds its own absolute path, so one that was moved or copied is of no use.
is_usable_venv() {
    [[ ! -e $venv/unfinished ]] && is_recent_python "$venv/bin/python" && grep -qsF "$venv" "$venv/bin/activate"
}

install_project() {
    local kind=$1 state=$2 extras=''
    if [[ $kind == dev ]]; then extras='[dev]'; fi
    echo "Setting up $venv. This takes a minute or so."
    is_usable_venv || create_venv
    "$venv/bin/python" -c 'import pip' 2>/dev/null || "$venv/bin/python" -m ensurepip
    # The newest releases of several packages have no wheel for an Intel Mac, and need a compiler.
    (cd "$root" && "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile --prefer-binary --editable ".$extras") ||
        fail "pip could not install the project; its message is above. Check the network and run this again."
    rm -f "$venv/unfinished"
    echo "$state" | tee "$venv/installed-run" >"$venv/installed-$kind"
}

use_venv() {
    local state
    state="$root $(cksum <"$root/pyproject.toml")"
    (
        # Two commands started together must not both set up. macOS has no flock.
        if command -v flock >/dev/null; then flock 9 || true; fi
        if [[ ! -x $venv/bin/python || $(cat "$venv/installed-$1" 2>/dev/null) != "$state" ]]; then
            install_project "$1" "$state"
        fi
    ) 9<"$root/pyproject.toml" </dev/null >&2
    export PATH=$venv/bin:$PATH
}
