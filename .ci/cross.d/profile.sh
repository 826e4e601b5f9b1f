# shellcheck shell=bash
# Profiles of programs whose debug information is elsewhere. Sourced by .ci/cross.

# The build that the docs advise for profiles.
use_line_tables() {
  use_native line-tables
  export CARGO_PROFILE_RELEASE_DEBUG=line-tables-only
}

# build_call_sites [RUSTC_ARGUMENTS...]: prints the path of the tests of call sites.
build_call_sites() {
  cargo rustc --release --features profile --test call_sites \
    --message-format json-render-diagnostics -- "$@" | grep -o '"executable":"[^"]*' | cut -d '"' -f 4
}

# expect_site MEBIBYTES TEXT TABLE: in a table of `pprof -top -lines`, that much is put down to the
# line of tests/call_sites/work.rs that has the text.
expect_site() {
  local line
  line=$(grep -nF "$2" tests/call_sites/work.rs | cut -d : -f 1)
  grep -E "^ *$1MB .*/work\.rs:$line( |$)" <<<"$3" || die "$3"$'\n'"no row has $1 MiB at line $line"
}

# The real pprof names a stripped program's profile.
check_stripped_profile() {
  need_pprof
  need_packages binutils
  use_line_tables
  local folder=$CARGO_TARGET_DIR/stripped program table id
  program=$(build_call_sites)
  id=$(readelf --notes "$program" | awk '/Build ID/ { print $3 }')
  rm -rf "$folder"
  mkdir -p "$folder/symbols/$id"
  objcopy --strip-all "$program" "$folder/service"
  CALL_SITES_HAVE=addresses CALL_SITES_PPROF=$folder/heap.pb.gz "$folder/service" it_has_its_time
  rm "$folder/service"
  local top=(pprof -top -lines -hide=/library/ -unit=MB -nodefraction=0)

  table=$("${top[@]}" "$folder/heap.pb.gz")
  ! grep work.rs <<<"$table" || die "the stripped program's profile has names of its own"

  # Given the unstripped program, and then left to find it by its build id.
  cp "$program" "$folder/symbols/$id/service"
  for table in "$("${top[@]}" "$program" "$folder/heap.pb.gz")" \
    "$(PPROF_BINARY_PATH=$folder/symbols "${top[@]}" "$folder/heap.pb.gz")"; do
    for mebibytes in 3 4 5 6 10; do
      expect_site "$mebibytes" "($mebibytes * MIB)" "$table"
    done
  done
  expect_report '7(\.0)?MB.*: tenant "a"$' pprof -tags "$folder/heap.pb.gz"
  # Go's own finds the function, but not the line.
  expect_report '^ *10MB .* in_a_task$' go tool pprof -top -unit=MB "$program" "$folder/heap.pb.gz"
}

check_split_debug_info() {
  use_line_tables
  local program
  program=$(build_call_sites -C split-debuginfo=unpacked -C debuginfo=2)
  CALL_SITES_HAVE=lines "$program"
  program=$(build_call_sites -C split-debuginfo=packed)
  CALL_SITES_HAVE=lines "$program"
  # A copy has no package beside it.
  cp "$program" "$CARGO_TARGET_DIR/call_sites"
  CALL_SITES_HAVE=functions "$CARGO_TARGET_DIR/call_sites"
}
