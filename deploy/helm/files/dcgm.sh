# Runs DCGM's diagnostic. $1 is where the host's folders are mounted, $2 takes the results, and $3 is the level.
host=$1 results=$2

# Most container runtimes do not bring in the driver for a pod that asks for no GPU, so we link to the host's.
# Only NVIDIA's libraries are linked, since the host's C library would not suit this image.
for root in "$host/driver" "$host/run/nvidia/driver" "$host"; do
  for folder in "$root"/usr/lib/*-linux-gnu/nvidia/current "$root"/usr/lib/*-linux-gnu "$root"/usr/lib64 "$root"/lib64 \
      "$root"/usr/lib "$root"/usr/lib/nvidia/tesla "$root"/usr/local/glibc/usr/lib "$root"; do
    if [ -e "$folder/libnvidia-ml.so.1" ]; then
      mkdir "$results/lib"
      ln -s "$folder"/libnvidia-*.so* "$folder"/libcuda.so* "$results/lib"
      export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$results/lib"
      export PATH="$PATH:$root/usr/bin:$root/usr/lib/nvidia/current:$root/bin"
      break 2
    fi
  done
done

if nvidia-smi --query-gpu=mig.mode.current --format=csv,noheader | grep -q Enabled; then
  echo "node Skip DCGM's diagnostic does not run where a GPU is in MIG mode" > "$results/skipped"
else
  nv-hostengine
  dcgmi diag --run "$3" --json > "$results/diag.json"
  echo $? > "$results/status"
fi
