# shellcheck shell=bash disable=SC2034
# What the scripts share. Sourcing it moves to the repository's root.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

BUILD_PACKAGES=(g++ cmake ninja-build pkg-config libabsl-dev libspdlog-dev libboost-dev libssl-dev
  libxxhash-dev libnuma-dev liburing-dev libhiredis-dev libcli11-dev nlohmann-json3-dev
  libflatbuffers-dev flatbuffers-compiler libcpp-httplib-dev prometheus-cpp-dev libgtest-dev
  libgmock-dev zlib1g-dev)
TEST_PACKAGES=(redis-server redis-tools nutcracker openssl)
PYTHON_FLAGS=(-DKVTIER_BUILD_PYTHON=ON "-DPython_EXECUTABLE=$PWD/.venv/bin/python")

# Installs those of the named Debian packages that are missing. It reports on standard error.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "No apt-get here. Assuming that these, or their equals, are installed: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "Installing missing packages: ${missing[*]}" >&2
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# Makes the virtual environment .venv if it is missing.
make_venv() {
  install_packages python3 python3-dev python3-venv
  .venv/bin/python -m pip --version &>/dev/null || python3 -m venv --clear .venv
}

# Installs into .venv what is missing of the named dependency groups of pyproject.toml.
install_python_groups() {
  local requirements
  requirements=$(.venv/bin/python -c '
import sys, tomllib
groups = tomllib.load(open("pyproject.toml", "rb"))["dependency-groups"]
print(*(line for name in sys.argv[1:] for line in groups[name]), sep="\n")' "$@")
  .venv/bin/python -m pip install --quiet --no-compile --disable-pip-version-check \
    --requirement /dev/stdin <<<"$requirements" >&2
}

# configure DIR [CMAKE_FLAG...]
configure() {
  local dir=$1 generator=(-G Ninja)
  shift
  [[ ! -f $dir/CMakeCache.txt ]] || generator=()
  cmake -S . -B "$dir" "${generator[@]}" "$@" >&2
}

# build DIR TARGET [CMAKE_FLAG...]. It reports on standard error.
build() {
  local dir=$1 target=$2
  shift 2
  configure "$dir" "$@"
  cmake --build "$dir" --target "$target" --parallel "$(nproc)" >&2
}

# build_sanitized SANITIZERS TARGET. The folder is named for the first sanitizer: build-address.
build_sanitized() {
  build "build-${1%%,*}" "$2" -DKVTIER_SANITIZE="$1" -DKVTIER_CUDA=OFF -DKVTIER_WERROR=ON \
    -DKVTIER_UNITY=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 -g1"
}

# run_tests DIR [CTEST_FLAG...]. With --verbose it shows each skip and its reason.
run_tests() {
  ctest --output-on-failure --no-tests=error --parallel 2 --test-dir "$@"
}
