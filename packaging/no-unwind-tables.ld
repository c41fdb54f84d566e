/* A panic aborts and the program is stripped, so nothing would read these tables. They are an eighth of its size.
   The compiler's own option for that has no effect with link-time optimisation. */
SECTIONS { /DISCARD/ : { *(.eh_frame) *(.gcc_except_table*) } } INSERT AFTER .text;
