# Sourced by the other scripts. Changes to the project directory and defines the set-up functions.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PROJECT_DIRECTORY=$PWD

# Set UV to the uv on PATH or, if that is absent or too old for our options, to a copy in .venv-uv.
install_uv() {
    for UV in uv "$PROJECT_DIRECTORY/.venv-uv/bin/uv"; do
        if "$UV" --system-certs help >/dev/null 2>&1; then
            return
        fi
    done
    echo "Installing uv..." >&2
    # From /, because pyenv refuses to run in a directory whose .python-version is not installed.
    (cd / && "${PYTHON:-python3}" -m venv --clear "$PROJECT_DIRECTORY/.venv-uv")
    .venv-uv/bin/python -m pip install -qq --disable-pip-version-check "$(grep -o '^uv==[0-9.]*' requirements-dev.txt)"
}

# Print the path of an installed interpreter that satisfies the request $1.
find_python() {
    "$UV" --directory / python find --system --no-project --resolve-links "$1"
}

# Create the virtual environment unless it is usable, and put it first on PATH.
# It uses $PYTHON, or the version in .python-version, or a later one.
activate_environment() {
    local python version
    install_uv
    VIRTUAL_ENV=$PROJECT_DIRECTORY/.venv
    version=$(tr -d '[:space:]' <.python-version)
    if [ -n "${PYTHON:-}" ]; then
        python=$("$PYTHON" -c 'import sys; print(sys.executable)')
        VIRTUAL_ENV+=-$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
    fi
    if ! "$VIRTUAL_ENV/bin/python" -c "import sys; sys.exit(sys.version_info < (${version/./, }))" 2>/dev/null; then
        if [ -z "${python:-}" ] && ! python=$({ find_python "$version" || find_python ">=$version"; } 2>/dev/null); then
            echo "Python $version or later is not installed. Install it, or set PYTHON=/path/to/python." >&2
            exit 1
        fi
        # With pip, because error messages tell the user to install an extra's packages with it.
        "$UV" venv --quiet --clear --relocatable --seed --python "$python" "$VIRTUAL_ENV"
    fi
    export VIRTUAL_ENV PATH="$VIRTUAL_ENV/bin:$PATH"
}

# Install `uv pip install` arguments at the pinned versions. This uses no network when they are installed.
install_packages() {
    activate_environment
    "$UV" pip install --quiet --constraints requirements-dev.txt "$@"
}

install_dev_packages() {
    install_packages --editable . --requirements requirements-dev.txt
}

install_node_packages() {
    if ! command -v npm >/dev/null; then
        echo "npm is not on PATH, so the tests that need Node will be skipped." >&2
    elif [ package-lock.json -nt node_modules/.package-lock.json ]; then
        npm ci --include=dev --ignore-scripts --no-audit --no-fund --loglevel=error >&2
    fi
}
