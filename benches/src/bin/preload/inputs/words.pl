# For Perl: an index of the words of a text, built and dropped three times.
use strict;
use warnings;

srand(1);
for my $round (1 .. 3) {
    my %index;
    for my $number (1 .. 25_000) {
        my $line = join ' ', map { 'w' . int rand rand 100_000 } 1 .. 8;
        push @{ $index{$_} }, { line => $number, text => $line } for split / /, $line;
    }
    my @common = sort { @{ $index{$b} } <=> @{ $index{$a} } || $a cmp $b } keys %index;
    print "@common[0 .. 9]\n";
}
