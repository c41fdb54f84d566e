# Keeps trying to have as many children as its argument says. They are zombies, which cost only their PID.
my $children = 0;
while (1) {
    my $pid = $children < $ARGV[0] ? fork : undef;
    if    (!defined $pid) { sleep 1 }
    elsif ($pid == 0)     { kill 'KILL', $$ }
    else                  { $children++ }
}
