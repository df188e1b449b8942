# Shared by the other scripts, which source it.
# shellcheck shell=bash
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

build_packages=(g++ cmake ninja-build ccache pkg-config ca-certificates libboost-dev libcli11-dev
  libcsv-dev libcurl4-openssl-dev libfmt-dev libhwloc-dev libhwy-dev libopenblas-dev libopenmpi-dev
  libpcre2-dev libsimdjson-dev libssl-dev libutf8proc-dev libyaml-cpp-dev nlohmann-json3-dev
  openmpi-bin)
test_packages=(libboost-context-dev libgmock-dev libgtest-dev)

# Runs a set-up command. Scripts that run at the same time take turns.
one_at_a_time() {
  mkdir -p "$root/build"
  (
    flock 8
    "$@" 8>&-
  ) 8>"$root/build/.set-up-lock"
}

# Installs those of the given Debian packages that are missing. Where it may not, it lists them and
# goes on, since they may have come another way.
need_packages() { one_at_a_time install_packages "$@"; }

install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    [[ -e $root/build/build.ninja ]] || echo "Needed, by their Debian names: $*" >&2
    return
  fi
  local installed package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' "$@" 2>/dev/null || true)
  for package; do
    grep -qxF "installed $package" <<<"$installed" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  if ((EUID != 0)); then
    if ! sudo -n true 2>/dev/null && ! { [[ -t 0 ]] && sudo -v; }; then
      echo "These packages are missing; as root, run: apt-get install ${missing[*]}" >&2
      return
    fi
    apt=(sudo "${apt[@]}")
  fi
  echo "Installing ${missing[*]}" >&2
  "${apt[@]}" update >&2 </dev/null
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >&2 </dev/null
}

# build_preset PRESET FOLDER [TARGET...] builds on standard error, silently if nothing is to do.
build_preset() {
  local preset=$1 folder=$root/$2
  shift 2
  mkdir -p "$folder"
  (
    flock 9
    # `test` adds to the folder of `release`, so that the program is compiled once.
    if [[ ! -e $folder/build.ninja || ! -e $folder/.configured-$preset ]]; then
      cmake -S "$root" --preset "$preset" --log-level=WARNING
      touch "$folder/.configured-$preset"
    fi
    [[ $(ninja -C "$folder" -n "$@" 2>&1) == *"no work to do"* ]] || ninja -C "$folder" "$@"
  ) 9>"$folder/.lock" >&2 </dev/null
}

# Puts the Python tools on the PATH. They are large, so all checkouts share them.
need_python() {
  need_packages python3 python3-dev python3-venv
  local requirements=("$root"/tests/requirements{,-no-deps}.txt) venv
  venv=${XDG_CACHE_HOME:-$HOME/.cache}/shardfit/venv-$(cat "${requirements[@]}" | sha256sum | cut -c1-12)
  one_at_a_time install_python "$venv" "${requirements[@]}"
  PATH=$venv/bin:$PATH
}

install_python() {
  local venv=$1 requirements=$2 without_dependencies=$3
  [[ ! -e $venv/complete ]] || return 0
  echo "Installing Python packages in $venv" >&2
  python3 -m venv --clear "$venv"
  "$venv/bin/pip" install --quiet --requirement "$requirements" >&2
  "$venv/bin/pip" install --quiet --no-deps --requirement "$without_dependencies" >&2
  touch "$venv/complete"
}
