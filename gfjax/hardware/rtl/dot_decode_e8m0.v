// An MX scale as a number: 2^(code - 127), or NaN.
module dot_decode_e8m0 (
    input  wire [7:0]  code,
    output wire [12:0] number
);
  assign number = {&code, 3'b000, code, 1'b1};
endmodule
