#include <stdio.h>

#include "sum.h"

int main(void) {
    printf("sum %d\n", sum_over_two_ranks(20, 22));
    return 0;
}
