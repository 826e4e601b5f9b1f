# shellcheck shell=bash
# The real pprof names a stripped program's profile. Sourced by .ci/cross.

# expect_site MEBIBYTES TEXT TABLE: in a table of `pprof -top -lines`, that much is put down to the
# line of tests/call_sites/work.rs that has the text.
expect_site() {
  local line
  line=$(grep -nF "$2" tests/call_sites/work.rs | cut -d : -f 1)
  grep -E "^ *$1MB .*/work\.rs:$line( |$)" <<<"$3" || die "$3"$'\n'"no row has $1 MiB at line $line"
}

check_stripped_profile() {
  need_go
  need_packages binutils
  use_native outside-tools
  local folder=$CARGO_TARGET_DIR/stripped program table id
  program=$(
    CARGO_PROFILE_RELEASE_DEBUG=line-tables-only cargo test --release --features profile \
      --test call_sites --no-run --message-format json-render-diagnostics |
      grep -o '"executable":"[^"]*' | cut -d '"' -f 4
  )
  id=$(readelf --notes "$program" | awk '/Build ID/ { print $3 }')
  rm -rf "$folder"
  mkdir -p "$folder/symbols/$id"
  objcopy --strip-all "$program" "$folder/service"
  CALL_SITES_HAVE=addresses CALL_SITES_PPROF=$folder/heap.pb.gz "$folder/service" it_has_its_time
  rm "$folder/service"
  local top=(go tool pprof -top -lines -unit=MB -nodefraction=0)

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
  expect_report '7MB.*: tenant "a"$' go tool pprof -tags "$folder/heap.pb.gz"
}
