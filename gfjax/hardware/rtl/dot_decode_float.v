// A float's code as a number. The exponent is its field, or 1 if it is subnormal.
module dot_decode_float #(
    parameter EXP = 5,
    parameter MAN = 10,
    parameter SIGNED = 1,
    parameter SUBNORMALS = "gradual",  // or "flush", or "none"
    parameter SPECIALS = "ieee"        // or "nan", "fnuz" or "finite"
) (
    input  wire [SIGNED+EXP+MAN-1:0] code,
    output wire [EXP+MAN+4:0]        number
);
  wire [EXP+MAN-1:0] magnitude = code[EXP+MAN-1:0];
  wire [EXP-1:0]     field = magnitude[MAN+:EXP];
  wire [MAN:0]       fraction = magnitude & ~({(EXP + MAN) {1'b1}} << MAN);
  wire               sign = SIGNED && code[SIGNED+EXP+MAN-1];

  wire zero = SUBNORMALS == "flush" ? ~|field : ~|magnitude;
  wire infinite = SPECIALS == "ieee" && &field && ~|fraction;
  wire nan = SPECIALS == "ieee" ? &field && |fraction :
             SPECIALS == "nan"  ? &magnitude :
             SPECIALS == "fnuz" ? sign && ~|magnitude : 1'b0;

  wire           normal = SUBNORMALS == "none" ? !zero : |field;
  wire           subnormal = SUBNORMALS == "gradual" && !normal;
  wire [EXP-1:0] exponent = field | subnormal;
  wire [MAN:0]   significand = normal ? fraction | (1'b1 << MAN) : subnormal ? fraction : 1'b0;

  assign number = {nan, infinite, zero, sign, exponent, significand};
endmodule
