# Source this from bash, with the extras that you need:   source scripts/environment.sh all,dev
#
# It activates the checkout's .venv, and makes it first if need be. pip runs only when an extra is missing or
# pyproject.toml has changed. PYTHON names the interpreter for a new .venv (default: python3).

sp_train_environment() {
    local extras=$1 root venv fingerprint extra stale=
    root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd) || return
    venv=$root/.venv

    if [[ ! -x $venv/bin/python || ! -x $venv/bin/pip ]]; then
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "sp_train needs Python 3.11 or newer. Set PYTHON to one." >&2
            return 1
        }
        "${PYTHON:-python3}" -m venv --clear "$venv" || return
    fi
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH

    fingerprint=$(cksum <"$root/pyproject.toml")
    for extra in ${extras//,/ }; do
        [[ $(cat "$venv/.extra-$extra" 2>/dev/null) == "$fingerprint" ]] || stale=1
    done
    [[ $stale ]] || return 0

    echo "Installing sp_train[$extras] into $venv" >&2
    (cd "$root" && python -m pip install --disable-pip-version-check --editable ".[$extras]" >&2) || return
    for extra in ${extras//,/ }; do
        echo "$fingerprint" >"$venv/.extra-$extra"
    done
}

sp_train_environment "${1:-all}"
