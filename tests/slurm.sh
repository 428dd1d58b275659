# Starts a Slurm on the two nodes of two_nodes.py, and ends once both can take a job. It needs root.
set -e
mkdir -p "$HOME/slurm" && cd "$HOME/slurm"
mkdir -p state first second
chmod 755 "$HOME"
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=first
SlurmUser=root
AuthInfo=socket=$PWD/munge.socket
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/%n
SlurmctldPidFile=$PWD/controller.pid
SlurmdPidFile=$PWD/%n.pid
SlurmctldLogFile=$PWD/controller.log
SlurmdLogFile=$PWD/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
SlurmdParameters=config_overrides
NodeName=first,second CPUs=2
PartitionName=all Nodes=ALL Default=YES
CONF
mungekey --create --keyfile "$PWD/munge.key"
munged --force --key-file "$PWD/munge.key" --socket "$PWD/munge.socket" \
  --pid-file "$PWD/munge.pid" --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed"
slurmctld
slurmd
on-other slurmd
for _ in $(seq 120); do
  [ "$(sinfo --noheader --states=idle --format=%D)" = 2 ] && exit
  sleep 1
done
tail ./*.log
exit 1
